"""A run as a plain Hugging Face model, ready to publish."""
