"""A ``compute_metrics`` that decodes the predictions and scores them against references."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, cast

import numpy as np

from ..logs import LogOnce
from . import scorers
from .direction import lower_is_better

if TYPE_CHECKING:
    from transformers import EvalPrediction, PreTrainedTokenizerBase

Reference = str | Sequence[str]
GivenReferences = str | Sequence[Reference] | Mapping[str, Sequence[Reference]]
Metric = str | scorers.EvaluateModule
NAMES = ("bleu", "chrf", "rouge", "wer", "cer")
REFERENCE_COLUMNS = ("references", "reference", "target")


def decode(tokenizer: "PreTrainedTokenizerBase", ids: Iterable[np.ndarray]) -> list[str]:
    """Text from rows of ids, with any -100 left out."""
    rows = [row[row >= 0].tolist() for row in map(np.asarray, ids)]
    return [text.strip() for text in tokenizer.batch_decode(rows, skip_special_tokens=True)]


class TextMetrics:
    """Scores generated text: ``compute_metrics=TextMetrics("bleu", "chrf")``.

    Args:
        metrics: Any of "bleu", "chrf", "rouge", "wer" and "cer", or metrics from ``evaluate.load``.
        tokenizer: By default the trainer's.
        references: The raw references: the name of a column, a list with one entry for each row, or such lists by the
            name of the evaluation set. An entry is a string or several. By default the column "references",
            "reference" or "target" if there is one, and else the decoded labels.
        target_lang: Chooses the tokenisers of BLEU and ROUGE. By default they follow the references' script.
        use_stemmer: Stem English words for ROUGE, as transformers' summarisation example does.
        normalize: Applied to predictions and references before scoring.
    """

    def __init__(
        self,
        *metrics: Metric | Sequence[Metric],
        tokenizer: "PreTrainedTokenizerBase | None" = None,
        references: GivenReferences | None = None,
        target_lang: str | None = None,
        use_stemmer: bool = False,
        normalize: Callable[[str], str] | None = None,
    ) -> None:
        groups = (given if isinstance(given, list | tuple) else [given] for given in metrics)
        chosen = cast(list[Metric], [metric for group in groups for metric in group])
        if not chosen:
            raise ValueError(f"Name at least one metric: {', '.join(NAMES)}.")
        self._scorers = [_scorer(metric, use_stemmer) for metric in chosen]
        self.tokenizer, self.references = tokenizer, references
        self.target_lang, self.normalize = target_lang, normalize
        names = [metric.lower() if isinstance(metric, str) else metric.name for metric in chosen]
        self.keys = [key for name in names for key in (scorers.ROUGE_KEYS if name == "rouge" else [name])]
        self.main_key: str = "rougeL" if names[0] == "rouge" else names[0]
        self.greater_is_better = not lower_is_better(self.main_key)
        self._log_once = LogOnce()

    def score(self, predictions: Sequence[str], references: Sequence[str | Sequence[str]]) -> dict[str, float]:
        """Score texts directly. A row has one reference or several. The result has ``keys``."""
        if len(predictions) != len(references) or not len(predictions):
            raise ValueError(f"There are {len(predictions)} predictions and {len(references)} references.")
        rows = [[row] if isinstance(row, str) else [] if row is None else list(row) for row in references]
        for number, row in enumerate(rows):
            if not row or not all(isinstance(text, str) for text in row):
                raise ValueError(f"Row {number} has no reference text, but {references[number]!r}.")
        if (normalize := self.normalize) is not None:
            predictions, rows = list(map(normalize, predictions)), [list(map(normalize, row)) for row in rows]
        language = scorers.target_language(self.target_lang, rows)
        values = {}
        for scorer in self._scorers:
            scores = scorer(predictions, rows, language)
            values.update(scores.values)
            if scores.signature:
                self._log_once.info(scores.signature)
        return values

    def __call__(self, prediction: "EvalPrediction") -> dict[str, float]:
        """Score what a trainer passes to ``compute_metrics``."""
        # Under s2strain's trainer the prediction knows its data set and tokenizer; stock's does not.
        texts = getattr(prediction, "texts", None)
        tokenizer = self.tokenizer or (texts and texts.tokenizer)
        if tokenizer is None:
            raise ValueError("TextMetrics needs a tokenizer: pass tokenizer=, or processing_class= to the trainer.")
        ids, labels = prediction.predictions, prediction.label_ids
        if isinstance(ids, list):
            ids, labels = [row for batch in ids for row in batch], labels and [row for batch in labels for row in batch]
        if isinstance(ids, tuple) or np.asarray(ids[0]).dtype.kind != "i":
            raise ValueError("TextMetrics got logits instead of generated ids: set predict_with_generate=True.")
        references = self.references if texts is None else texts.raw_references()
        if isinstance(references, str | Mapping):
            raise ValueError("References by column or by set need s2strain's trainer. Pass them as a list.")
        if references is None:
            if labels is None:
                return {}
            self._log_once.info("Scoring against decoded labels. For publishable scores, give TextMetrics references.")
            references = decode(tokenizer, labels)
        # With num_return_sequences, the first sequence of each row is scored.
        rows = len(references if labels is None else labels)
        return self.score(decode(tokenizer, ids[:: max(len(ids) // rows, 1)]), references)


def _scorer(metric: Metric, use_stemmer: bool) -> scorers.Scorer:
    if not isinstance(metric, str) and hasattr(metric, "compute"):
        return scorers.from_evaluate(metric)
    name = metric.lower() if isinstance(metric, str) else None
    if name in ("wer", "cer"):
        return scorers.error_rate(name)
    known: dict[str | None, scorers.Scorer] = {
        "bleu": scorers.bleu,
        "chrf": scorers.chrf,
        "rouge": partial(scorers.rouge, use_stemmer=use_stemmer),
    }
    if name not in known:
        raise ValueError(f"Unknown metric {metric!r}. Choose from {', '.join(NAMES)}, or pass evaluate.load(...).")
    return known[name]
