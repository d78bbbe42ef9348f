"""Find what would go wrong in an evaluation before its loop begins."""

from ..errors import InputError, checking_input
from ..generation.settings import GenerationSettings
from ..metrics.references import check_column, check_count, list_for_set
from ..metrics.text import TextMetrics
from ..models.whisper import Whisper
from ..types import Options, Row
from .evaluation import Evaluation

_LARGE_LOGITS = 2**30


def check_evaluation(evaluation: Evaluation, options: Options) -> None:
    """Raise what would otherwise go wrong only in or after the loop."""
    if evaluation.generates:
        _check_generation(evaluation, options)
    compute_metrics = evaluation.setup.compute_metrics
    if isinstance(compute_metrics, TextMetrics) and not evaluation.loss_only:
        if not evaluation.generates:
            raise InputError("TextMetrics scores generated text: set predict_with_generate=True.")
        list_for_set(compute_metrics.references, evaluation.prefix, evaluation.set_name)


def _check_generation(evaluation: Evaluation, options: Options) -> None:
    settings = GenerationSettings.resolve(evaluation.model, *evaluation.setup.layers, options)
    with checking_input():
        settings.config.validate()
    languages = settings.options.get("language")
    if isinstance(languages, list | tuple) and len(set(languages)) > 1 and evaluation.sorts:
        raise InputError(
            "A list of languages cannot follow rows that are sorted into batches. Put each row's language in a "
            "column, and name that as target_language_from."
        )
    copies = (settings.config.num_return_sequences or 1) > 1 and not settings.options.get("temperature")
    if copies and isinstance(evaluation.batcher.adapter, Whisper):
        evaluation.log_once.warn(
            "Whisper's generate returns copies of the best sequence, not the n best. With temperature it samples."
        )


def check_references(evaluation: Evaluation) -> None:
    """For use before training, where it is worth building a row and the set is the trainer's own."""
    compute_metrics = evaluation.setup.compute_metrics
    data = evaluation.data
    if not isinstance(compute_metrics, TextMetrics) or evaluation.loss_only or data is None:
        return
    references = compute_metrics.references
    if isinstance(references, str):
        first: Row = next(iter(data.stream), {}) if data.streamed else data.indexed[0]
        check_column(references, [*data.table_columns, *first])
        return
    listed = list_for_set(references, evaluation.prefix, evaluation.set_name)
    if listed is not None and not data.streamed:
        check_count(len(listed), len(data.indexed), evaluation.prefix)


def warn_of_large_logits(evaluation: Evaluation) -> None:
    if evaluation.generates or evaluation.loss_only or evaluation.args.batch_eval_metrics:
        return
    config = getattr(evaluation.batcher.adapter.model, "config", None)
    vocabulary = getattr(config, "vocab_size", None)
    if not vocabulary or evaluation.lengths is None:
        return
    size = 4 * len(evaluation.lengths) * evaluation.lengths.longest_output * vocabulary
    if size >= _LARGE_LOGITS:
        evaluation.log_once.warn(
            f"compute_metrics will get logits of about {size / 2**30:,.1f} GiB, held in memory on every rank. Set "
            "predict_with_generate=True to give it generated ids, or pass preprocess_logits_for_metrics."
        )
