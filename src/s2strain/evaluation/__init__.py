"""The evaluation loop: sort, share among ranks, generate, restore the order, score."""
