"""mBART: BART with the norms first."""

from .bart import Bart


class MBart(Bart):
    model_classes = ("MBartForConditionalGeneration",)
    norm_first = True
