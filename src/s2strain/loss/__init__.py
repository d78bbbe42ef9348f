"""The token-weighted loss, label smoothing and chunked logits."""
