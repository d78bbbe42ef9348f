"""Pegasus: Marian with the norms first."""

from .marian import Marian


class Pegasus(Marian):
    model_types = ("pegasus",)
    model_classes = ("PegasusForConditionalGeneration",)
    norm_first = True
