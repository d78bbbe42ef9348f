"""mBART: BART with the norms first, and a language token that starts the decoder."""

from transformers import PreTrainedTokenizerBase

from .bart import Bart
from .base import Language, token_ids


class MBart(Bart):
    model_types = ("mbart", "plbart")
    model_classes = ("MBartForConditionalGeneration",)
    norm_first = True
    rotates_labels = True

    def language_in_labels(self, labels: list[int]) -> Language:
        if len(labels) > 1 and labels[-2] in token_ids(self.model.generation_config.eos_token_id):
            return (("decoder_start_token_id", labels[-1]),)
        return super().language_in_labels(labels)

    def language_option(self, tokenizer: PreTrainedTokenizerBase | None) -> str:
        """The first mBART starts its decoder with the language; mBART-50 starts with EOS and then forces it."""
        if type(tokenizer).__name__.removesuffix("Fast") in ("MBartTokenizer", "PLBartTokenizer"):
            return "decoder_start_token_id"
        return super().language_option(tokenizer)
