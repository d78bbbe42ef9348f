"""A ``compute_metrics`` that decodes the predictions and scores them against references."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, cast

import numpy as np

from ..errors import InputError
from ..logs import LogOnce
from ..types import Nested
from . import bootstrap, external, paired, scorers
from .comparison import Comparison
from .direction import lower_is_better
from .named import NAMES, Metric, scorer_for
from .preparation import TextPreparation
from .references import ChosenReferences, GivenReferences, Reference, ReferenceChooser, check_count, texts_of
from .scored import UNSEEN, Scored

if TYPE_CHECKING:
    from transformers import EvalPrediction, PreTrainedTokenizerBase

    from ..evaluation.texts import EvalTexts
    from ..models.decoding import TextDecoder

_SEVERAL_KEYS = {"rouge": scorers.ROUGE_KEYS}
ROWS_BEING_SCORED: ContextVar["EvalTexts | None"] = ContextVar("rows being scored", default=None)
"""Set while s2strain's trainer calls ``compute_metrics``, which may hand ``TextMetrics`` a prediction of its own."""


class TextMetrics:
    """Scores generated text: ``compute_metrics=TextMetrics("bleu", "chrf")``.

    Args:
        metrics: Any of "bleu", "chrf", "chrf++", "ter", "rouge", "wer", "cer" and "exact_match"; a metric of
            ``evaluate``, or its name or folder; a function of ``predictions``, ``references`` and, if it has that
            parameter, ``sources``; or "module:function".
        tokenizer: By default the trainer's.
        references: The raw references: the name of a column, a list with one entry for each row, or a dict of such
            lists by the set's name in ``eval_dataset`` or by ``metric_key_prefix``. An entry is a string or several. By
            default the column "references", "reference" or "target" if there is one, and else the decoded labels. A
            plain list is one set's: the trainer's ``eval_dataset`` if it fits that, or else the first that is scored.
        target_lang: Chooses the tokenisers of BLEU and ROUGE. A script without spaces is recognised without it.
        bleu_tokenizer: One of sacreBLEU's, such as "intl" or "flores200", in place of the language's.
        use_stemmer: Stem English words for ROUGE, as transformers' summarisation example does.
        normalize: Applied to predictions and references before scoring.
        confidence: Add each score's 95% bootstrap interval, as in ``bleu_low`` and ``bleu_high``.

    Attributes:
        greater_is_better: Of the first metric. Set it to ``False`` for one of your own that should fall, so that
            ``compare`` knows which rows are the worst.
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
        bleu_tokenizer: str | None = None,
    ) -> None:
        chosen: list[Metric] = []
        for given in metrics:
            if isinstance(given, list | tuple):
                chosen += given
            else:
                chosen.append(cast(Metric, given))
        if not chosen:
            raise InputError(f"Name at least one metric: {', '.join(NAMES)}.")
        if bleu_tokenizer is not None:
            scorers.check_bleu_tokenizer(bleu_tokenizer)
        self._scorers: dict[str, scorers.Scorer] = {}
        for metric in chosen:
            scorer = scorer_for(metric, use_stemmer, bleu_tokenizer)
            if scorer.name in external.TRAINERS_KEYS:
                raise InputError(f"A metric is called {scorer.name}, which the trainer logs itself. Rename it.")
            known = self._scorers.setdefault(scorer.name, scorer)
            if known is not scorer and not (known.is_built_in and scorer.is_built_in):
                raise InputError(f"Two metrics are called {scorer.name}. Drop or rename one.")
        self.tokenizer = tokenizer
        self.references = references
        self.target_lang = target_lang
        self.normalize = normalize
        self.confidence = confidence
        self.keys = [key for name in self._scorers for key in _SEVERAL_KEYS.get(name, [name])]
        owners = dict.fromkeys(external.TRAINERS_KEYS, "")
        owners |= {key: name for name in self._scorers for key in (name, *_SEVERAL_KEYS.get(name, ()))}
        for name, scorer in self._scorers.items():
            if not scorer.is_built_in:
                self._scorers[name] = external.keeping_to_its_keys(scorer, owners)
        first = next(iter(self._scorers))
        self.main_key: str = "rougeL" if first == "rouge" else first
        self.greater_is_better = not lower_is_better(self.main_key)
        self.sources_name_clips = False
        self._drops_times = True
        self._log_once = LogOnce()
        self._chooser = ReferenceChooser(self._log_once)

    @property
    def needs_sources(self) -> bool:
        return any(scorer.needs_sources for scorer in self._scorers.values())

    @property
    def has_other_keys(self) -> bool:
        """Than ``keys``. Those of other people's metrics show only once they have run."""
        return not all(scorer.is_built_in for scorer in self._scorers.values())

    def score(
        self, predictions: Sequence[str], references: Sequence[Reference], sources: Sequence[str] | None = None
    ) -> dict[str, float]:
        """Score texts directly. A row has one reference or several.

        Rows with only blank references are left out, and counted as ``unscored_rows``. For a clip in which nothing
        is said, give ``"<|nospeech|>"``. Marks of time, such as ``<|1.20|>``, do not count.
        """
        return self.score_with_signatures(predictions, references, sources)[0]

    def compare(
        self,
        systems: Mapping[str, Sequence[str]],
        references: Sequence[Reference],
        *,
        sources: Sequence[str] | None = None,
        shown_rows: int = 3,
        seen: Sequence[bool] | None = None,
    ) -> Comparison:
        """Each system's scores with their intervals, and a paired bootstrap test of each against the first.

        Args:
            systems: Each one's name with its predictions.
            sources: Shown with the ``shown_rows`` rows that gained most and that lost most, or a lone system's worst.
            seen: For each row, whether it was trained on. The others are then also scored by themselves.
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
        if seen is not None and len(seen) != len(references):
            raise InputError(f"seen has {len(seen):,} rows, but the references have {len(references):,}.")
        scored = {name: self._score_rows(own, references, sources) for name, own in texts.items()}
        if not next(iter(scored.values())).kept:
            raise InputError("No row has a reference, so there is nothing to score.")
        contest = paired.Contest(scored, texts, [next(iter(texts_of(row)), "") for row in references], sources)
        marks = None if seen is None else np.asarray(seen, bool)
        falling = [] if self.greater_is_better else [self.main_key]
        return contest.result(self.main_key, falling, shown_rows, marks, not self.sources_name_clips)

    def _score_rows(
        self, predictions: Sequence[str], references: Sequence[Reference], sources: Sequence[str] | None = None
    ) -> Scored:
        chosen = list(self._scorers.values())
        for scorer in chosen:
            if scorer.needs_sources and sources is None and not scorer.may_lack_sources:
                raise InputError(f"The metric {scorer.name} needs the sources, and these rows have none.")
        prepare = TextPreparation(self.normalize, self._drops_times)
        every = [prepare.references(texts_of(row)) for row in references]
        kept = [number for number, row in enumerate(every) if row]
        rows = [every[number] for number in kept]
        texts = scorers.ScoredTexts(
            [prepare(predictions[row]) for row in kept],
            rows,
            scorers.target_language(self.target_lang, rows),
            None if sources is None else [sources[row] for row in kept],
        )
        found = {}
        for scorer in chosen if rows else ():
            result = scorer.function(texts)
            if not np.isfinite(list(result.values.values())).all():
                self._log_once.warn(f"The metric {scorer.name} gave NaN or infinity, which cannot be compared.")
            found[scorer.name] = result._replace(signature=result.signature + prepare.signature)
        unscored = len(references) - len(rows)
        if unscored:
            self._log_once.warn(f"{unscored} of {len(references)} rows have no reference, and are not scored.")
        return Scored(chosen, texts, kept, found)

    def score_with_signatures(
        self,
        predictions: Sequence[str],
        references: Sequence[Reference],
        sources: Sequence[str] | None = None,
        seen: np.ndarray | None = None,
    ) -> tuple[dict[str, float], dict[str, str]]:
        if len(predictions) != len(references) or not len(predictions):
            raise InputError(f"There are {len(predictions)} predictions and {len(references)} references.")
        if sources is not None:
            _check_texts("sources", sources, len(references))
        scored = self._score_rows(list(predictions), references, sources and list(sources))
        values = dict(scored.values)
        unseen = scored.without(seen)
        if unseen is not None:
            values |= {key + UNSEEN: value for key, value in unseen.values.items()}
        signatures = {}
        for name, own in scored.results.items():
            signatures[name] = own.signature
            if self.confidence and own.statistics is None:
                self._log_once.warn(f"{name} gives no figures for each row to resample, so it gets no interval.")
            elif self.confidence:
                signatures[name] += f"|{bootstrap.SIGNATURE}"
            self._log_once.info(signatures[name])
        if self.confidence:
            values |= scored.intervals()
        if len(scored.kept) < len(references):
            values["unscored_rows"] = len(references) - len(scored.kept)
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
        sources = None
        if self.needs_sources and texts is not None:
            sources = texts.sources()
        elif self.needs_sources and prediction.inputs is not None:
            sources = decode(_rows_of(prediction.inputs))
        seen = None if texts is None else texts.seen
        values, signatures = self.score_with_signatures(decode(ids), references.rows, sources, seen)
        if texts is not None:
            texts.references = references.rows
            texts.scoring["scores"] = [key for key in values if not key.endswith(("_low", "_high", "unscored_rows"))]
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


def _rows_of(ids: Nested) -> Nested:
    """``eval_do_concat_batches=False`` gives a list of batches."""
    in_batches = isinstance(ids, list) and ids and np.ndim(ids[0]) > 1
    if in_batches:
        return [row for batch in ids for row in batch]
    return ids
