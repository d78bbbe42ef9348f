"""Tokenizers that gain what the training rows need, in a form that plain transformers loads again."""
