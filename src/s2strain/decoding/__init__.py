"""Greedy and beam search on the live training weights."""
