"""BLEU, chrF, ROUGE, WER and CER as a ready ``compute_metrics``."""

from .text import TextMetrics

__all__ = ["TextMetrics"]
