"""A ``compute_metrics`` that decodes the predictions and scores them against references."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, cast

import numpy as np

from ..errors import InputError
from ..logs import LogOnce
from ..types import Nested
from . import bootstrap, paired, scorers
from .comparison import Comparison, RowChange
from .direction import lower_is_better
from .preparation import TextPreparation
from .references import ChosenReferences, GivenReferences, Reference, ReferenceChooser, check_count, texts_of

if TYPE_CHECKING:
    from transformers import EvalPrediction, PreTrainedTokenizerBase

    from ..evaluation.texts import EvalTexts
    from ..models.decoding import TextDecoder

Metric = str | scorers.EvaluateModule
NAMES = ("bleu", "chrf", "rouge", "wer", "cer")
_SEVERAL_KEYS = {"rouge": scorers.ROUGE_KEYS}
ROWS_BEING_SCORED: ContextVar["EvalTexts | None"] = ContextVar("rows being scored", default=None)
"""Set while s2strain's trainer calls ``compute_metrics``, which may hand ``TextMetrics`` a prediction of its own."""


class TextMetrics:
    """Scores generated text: ``compute_metrics=TextMetrics("bleu", "chrf")``.

    Args:
        metrics: Any of "bleu", "chrf", "rouge", "wer" and "cer", or metrics from ``evaluate.load``.
        tokenizer: By default the trainer's.
        references: The raw references: the name of a column, a list with one entry for each row, or a dict of such
            lists by the set's name in ``eval_dataset`` or by ``metric_key_prefix``. An entry is a string or several. By
            default the column "references", "reference" or "target" if there is one, and else the decoded labels. A
            plain list is one set's: the trainer's ``eval_dataset`` if it fits that, or else the first that is scored.
        target_lang: Chooses the tokenisers of BLEU and ROUGE. A script without spaces is recognised without it.
        use_stemmer: Stem English words for ROUGE, as transformers' summarisation example does.
        normalize: Applied to predictions and references before scoring.
        confidence: Add each score's 95% bootstrap interval, as in ``bleu_low`` and ``bleu_high``.
    """

    def __init__(
        self,
        *metrics: Metric | Sequence[Metric],
        tokenizer: "PreTrainedTokenizerBase | None" = None,
        references: GivenReferences | None = None,
        target_lang: str | None = None,
        use_stemmer: bool = False,
        normalize: Callable[[str], str] | None = None,
        confidence: bool = False,
    ) -> None:
        chosen: list[Metric] = []
        for given in metrics:
            if isinstance(given, list | tuple):
                chosen += given
            else:
                chosen.append(cast(Metric, given))
        if not chosen:
            raise InputError(f"Name at least one metric: {', '.join(NAMES)}.")
        self._scorers = dict(_named_scorer(metric, use_stemmer) for metric in chosen)
        self.tokenizer = tokenizer
        self.references = references
        self.target_lang = target_lang
        self.normalize = normalize
        self.confidence = confidence
        self.keys = [key for name in self._scorers for key in _SEVERAL_KEYS.get(name, [name])]
        first = next(iter(self._scorers))
        self.main_key: str = "rougeL" if first == "rouge" else first
        self.greater_is_better = not lower_is_better(self.main_key)
        self._drops_times = True
        self._log_once = LogOnce()
        self._chooser = ReferenceChooser(self._log_once)

    def score(self, predictions: Sequence[str], references: Sequence[Reference]) -> dict[str, float]:
        """Score texts directly. A row has one reference or several.

        Rows with only blank references are left out, and counted as ``unscored_rows``. For a clip in which nothing
        is said, give ``"<|nospeech|>"``. Marks of time, such as ``<|1.20|>``, do not count.
        """
        return self.score_with_signatures(predictions, references)[0]

    def compare(
        self,
        systems: Mapping[str, Sequence[str]],
        references: Sequence[Reference],
        *,
        sources: Sequence[str] | None = None,
        shown_rows: int = 3,
    ) -> Comparison:
        """Each system's scores with their intervals, and a paired bootstrap test of each against the first.

        Args:
            systems: Each one's name with its predictions.
            sources: Shown with the ``shown_rows`` rows that gained most, and those that lost most.
        """
        if not isinstance(systems, Mapping) or not systems or any(isinstance(own, str) for own in systems.values()):
            raise InputError("Give the systems as a dict of lists of texts: {'base': [...], 'new': [...]}.")
        if shown_rows < 0:
            raise InputError(f"shown_rows must be 0 or more, but is {shown_rows}.")
        texts = {name: list(own) for name, own in systems.items()}
        references = list(references)
        for name, own in texts.items():
            _check_texts(name, own, len(references))
        if sources is not None:
            sources = list(sources)
            _check_texts("sources", sources, len(references))
        scored = {name: self._score_rows(own, references) for name, own in texts.items()}
        first, *others = scored
        scores, kept = scored[first]
        if not kept:
            raise InputError("No row has a reference, so there is nothing to score.")
        for name, result in scores.items():
            if result.statistics is None:
                raise InputError(f"{name} gives no figures for each row to resample. Use {', '.join(NAMES)}.")
        statistics = {name: _statistics(own) for name, (own, _) in scored.items()}

        def describe(name: str, place: int, effect: float) -> RowChange:
            row = kept[place]
            reference = texts_of(references[row])[0]
            source = sources[row] if sources else None
            return RowChange(row + 1, effect, source, reference, texts[first][row], texts[name][row])

        gained = {}
        lost = {}
        for name in others:
            gained[name], lost[name] = paired.gained_and_lost(
                statistics[first][0], statistics[name][0], self.main_key, shown_rows, partial(describe, name)
            )
        signatures = {name: f"{own.signature}|{bootstrap.SIGNATURE}" for name, own in scores.items()}
        return Comparison(paired.estimates(statistics), gained, lost, self.main_key, signatures, len(kept))

    def _score_rows(
        self, predictions: Sequence[str], references: Sequence[Reference], names: Sequence[str] = ()
    ) -> tuple[dict[str, scorers.MetricResult], list[int]]:
        """The scores of each metric, or of those named, and the rows that have a reference."""
        prepare = TextPreparation(self.normalize, self._drops_times)
        every = [prepare.references(texts_of(row)) for row in references]
        kept = [number for number, row in enumerate(every) if row]
        texts = [prepare(text) for text, row in zip(predictions, every, strict=True) if row]
        rows = [every[number] for number in kept]
        found = {}
        if rows:
            language = scorers.target_language(self.target_lang, rows)
            for name in names or self._scorers:
                result = self._scorers[name](texts, rows, language)
                found[name] = result._replace(signature=result.signature + prepare.signature)
        unscored = len(references) - len(rows)
        if unscored:
            self._log_once.warn(f"{unscored} of {len(references)} rows have no reference, and are not scored.")
        return found, kept

    def score_with_signatures(
        self, predictions: Sequence[str], references: Sequence[Reference]
    ) -> tuple[dict[str, float], dict[str, str]]:
        if len(predictions) != len(references) or not len(predictions):
            raise InputError(f"There are {len(predictions)} predictions and {len(references)} references.")
        scores, kept = self._score_rows(predictions, references)
        values = {key: value for own in scores.values() for key, value in own.values.items()}
        signatures = {}
        for name, own in scores.items():
            signatures[name] = own.signature
            if self.confidence and own.statistics is None:
                self._log_once.warn(f"{name} gives no figures for each row to resample, so it gets no interval.")
            elif self.confidence:
                signatures[name] += f"|{bootstrap.SIGNATURE}"
            self._log_once.info(signatures[name])
        if self.confidence:
            for key, resamples in bootstrap.resampled(_statistics(scores)).items():
                values[f"{key}_low"], values[f"{key}_high"] = bootstrap.interval(resamples)
        if len(kept) < len(references):
            values["unscored_rows"] = len(references) - len(kept)
        return values, signatures

    def __call__(self, prediction: "EvalPrediction") -> dict[str, float]:
        """Score what a trainer passes to ``compute_metrics``, or an ``EvalPrediction`` made from it, row for row."""
        given: EvalTexts | None = getattr(prediction, "texts", None)
        texts = given or ROWS_BEING_SCORED.get()
        decode = self._decoder(texts).texts
        ids = prediction.predictions
        if texts is not None and texts.answers is not None and (given or ids is texts.result.predictions):
            ids = texts.answers
        ids = _rows_of(ids)
        if isinstance(ids, tuple) or np.asarray(ids[0]).dtype.kind != "i":
            raise InputError("TextMetrics got logits instead of generated ids: set predict_with_generate=True.")
        labels = None
        if prediction.label_ids is not None:
            labels = decode(_rows_of(prediction.label_ids))
        if texts is not None and texts.sequences == len(ids):
            references = self._chooser.choose(self.references, texts, labels)
        else:
            texts = None
            references = self._of_unknown_rows(labels)
        if references is None:
            if labels is None:
                return {}
            self._log_once.info("Scoring against decoded labels. For publishable scores, give TextMetrics references.")
            references = ChosenReferences(labels, "the decoded labels")
        # With num_return_sequences, the first sequence of each row is scored.
        each, rest = divmod(len(ids), len(references.rows))
        if not rest:
            ids = ids[::each]
        values, signatures = self.score_with_signatures(decode(ids), references.rows)
        if texts is not None:
            texts.references = references.rows
            texts.scoring["references"] = references.origin
            texts.scoring.setdefault("signatures", {}).update(signatures)
        return values

    def _decoder(self, texts: "EvalTexts | None") -> "TextDecoder":
        # It brings torch with it, which `compare` does without.
        from ..models.decoding import TextDecoder
        from ..models.wrappers import tokenizer_of

        tokenizer = self.tokenizer
        if tokenizer is None and texts is not None:
            tokenizer = texts.tokenizer
        if tokenizer is None:
            raise InputError("TextMetrics needs a tokenizer: pass tokenizer=, or processing_class= to the trainer.")
        if texts is None:
            return TextDecoder(tokenizer_of(tokenizer))
        return texts.decoder(tokenizer_of(tokenizer))

    def _of_unknown_rows(self, labels: list[str] | None) -> ChosenReferences | None:
        if isinstance(self.references, str | Mapping):
            raise InputError(
                "References by column or by set need s2strain's trainer, and all the rows that it gave "
                "compute_metrics. Pass them as a list."
            )
        if self.references is None:
            return None
        if labels is not None:
            check_count(len(self.references), len(labels), "evaluated")
        return ChosenReferences(self.references, "the given list")


def _check_texts(name: str, texts: Sequence[object], rows: int) -> None:
    if len(texts) != rows:
        raise InputError(f"{name} has {len(texts):,} rows, but the references have {rows:,}.")
    for row, text in enumerate(texts, 1):
        if not isinstance(text, str):
            raise InputError(f"{name}, row {row}: expected text, but found {text!r}.")


def _statistics(scores: Mapping[str, scorers.MetricResult]) -> list[bootstrap.RowStatistics]:
    return [own.statistics for own in scores.values() if own.statistics is not None]


def _rows_of(ids: Nested) -> Nested:
    """``eval_do_concat_batches=False`` gives a list of batches."""
    in_batches = isinstance(ids, list) and ids and np.ndim(ids[0]) > 1
    if in_batches:
        return [row for batch in ids for row in batch]
    return ids


def _named_scorer(metric: Metric, use_stemmer: bool) -> tuple[str, scorers.MetricFunction]:
    if not isinstance(metric, str) and hasattr(metric, "compute"):
        return metric.name, scorers.from_evaluate(metric)
    name = str(metric).lower()
    if name in ("wer", "cer"):
        return name, scorers.error_rate(name)
    if name == "bleu":
        return name, scorers.bleu
    if name == "chrf":
        return name, scorers.chrf
    if name == "rouge":
        return name, partial(scorers.rouge, use_stemmer=use_stemmer)
    raise InputError(f"Unknown metric {metric!r}. Choose from {', '.join(NAMES)}, or pass evaluate.load(...).")
