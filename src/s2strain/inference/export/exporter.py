"""From a run's folder to the exported one."""

import gc
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from ...config.checks import check_names, with_column_keys
from ...data.inputs import READING_KEYS
from ...data.sets import HOW_TO_ASK, UNNAMED, left_open
from ...errors import InputError
from ...generation.options import checked_settings, generation_layers
from ...generation.settings import config_to_save
from ...logs import get_logger, warn
from ...models.base import Model
from ...models.kinds import Kind
from ...models.saving import save_plain
from ...models.wrappers import TextProcessor, base_model
from ...runs.records import ModelRecord
from ...runs.stored_run import StoredRun
from ...types import Options
from ..averaging import choose_checkpoints, mean_of
from ..predictor import Predictor
from ..run_model import RunModel, as_dtype, known_options
from .card import Card, SplitScores
from .folder import CARD, check_target, filling
from .scores import VALIDATION_KEYS, Validation, stored_scores, validation_scores
from .weights import cast, merged

# With another value for any other option, the run's scores are not the exported model's.
_WITHOUT_EFFECT = {"device", "batch_size", "cache_dir", "trust_remote_code", "fast_decoding", "cuda_graphs"}


@dataclass(frozen=True)
class Export:
    """What ``export_model`` wrote.

    Attributes:
        steps: Whose weights these are, or are the mean of. Empty if the model is no run's.
        scores: The exported model's, on the validation data. With several sets, as in ``mean_bleu`` and ``news_bleu``.
        scores_before: With ``average``, those of the model that would otherwise have been exported.
    """

    folder: Path
    steps: list[int]
    scores: dict[str, float]
    scores_before: dict[str, float]


def export_model(
    run: str | Path,
    folder: str | Path,
    *,
    average: str | None = None,
    dtype: str | torch.dtype = "float32",
    overwrite: bool = False,
    do_eval: bool = True,
    metric_for_best_model: str | None = None,
    **options: object,
) -> Export:
    """Writes a plain Hugging Face model with its tokenizer, its generation config and a model card. LoRA is merged.

    Args:
        run: As for ``Predictor.from_pretrained``.
        average: "best:N" or "last:N", for the mean of that many checkpoints.
        dtype: "float32", "bfloat16" or "float16".
        overwrite: Replace the model and the card in a folder that has files. Its other files stay.
        do_eval: Score the model on the validation data, if the run's own scores do not hold for it.
        metric_for_best_model: Ranks the checkpoints for "best:N". By default the run's.
        options: Those of ``Predictor.from_pretrained``, and the config keys for other validation data and metrics.
    """
    check_names(options := with_column_keys(options), [*known_options(), *VALIDATION_KEYS, *READING_KEYS])
    data = {key: options.pop(key) for key in (*VALIDATION_KEYS, *READING_KEYS) if key in options}
    if metric_for_best_model and not (average or "").strip().lower().startswith("best"):
        raise InputError("metric_for_best_model ranks checkpoints to average. Set average to best:N too.")
    source, target, precision = RunModel.find(run, options), Path(folder).expanduser(), as_dtype("dtype", dtype)
    saved = source.saved
    check_target(target, map(Path, (saved.name, options.get("base_model") or saved.base or saved.name)), overwrite)  # type: ignore[arg-type]
    steps, words = _choose_weights(source, average, metric_for_best_model)

    stored = saved.run or StoredRun(target / "no run")
    is_runs = saved.is_final and not (average or data or source.given.keys() - _WITHOUT_EFFECT)
    scores = stored_scores(stored, saved.step) if is_runs and precision == torch.float32 else []
    validation = []
    if do_eval and not scores and (average or data or stored.data_name("validation")):
        asking = {key: source.keys.get(key) for key in HOW_TO_ASK}
        # A config's run records it, which saves loading the processor.
        takes_audio = not stored.config and saved.kind(source.keys) is Kind.SPEECH
        validation = Validation.find(stored, data, asking, takes_audio)
    before = _scored(source, *source.load(source.dtype), validation, "unaveraged") if average and validation else []
    if not stored.config and saved.record is not None:
        warn(f"{saved.name} records no run, so the card will lack the base model and the data. Export the run itself.")

    model, tokenizer = _load(source, list(steps.values()) if average else [None])
    layers = generation_layers(model, source.generation)
    model.generation_config = checked_settings(model, layers).config
    model.generation_config = config_to_save(model, None) or model.generation_config
    cast(model, precision)
    scores = _scored(source, model, tokenizer, validation, "exported") if validation else scores
    words += " The LoRA adapter is merged into the weights." if saved.is_adapter else ""
    words += (
        f" The weights are stored in {str(precision).removeprefix('torch.')}." if precision != torch.float32 else ""
    )
    with filling(target) as draft:
        save_plain(model, tokenizer, draft)
        _describe(source, Predictor(model, tokenizer, **source.predictor_options), draft, target, words, scores)
    return Export(target, list(steps), validation_scores(scores), validation_scores(before))


def _choose_weights(source: RunModel, average: str | None, metric: str | None) -> tuple[dict[int, Path], str]:
    """By step, with a sentence for the card."""
    saved = source.saved
    if not average:
        steps = {saved.step: Path(saved.name)} if saved.step else {}
        chosen_by = saved.record.chosen_by if saved.record and saved.is_final else None
        why = f", the best by {chosen_by.removeprefix('eval_')}" if chosen_by else ""
        return steps, f"These are the weights of step {saved.step:,}{why}." if steps else ""
    if saved.run is None or not (saved.config or saved.run.checkpoints):
        raise InputError(f"{saved.name} is no run's folder, so it has no checkpoints to average.")
    steps, which = choose_checkpoints(saved.run, average, metric)
    listed = ", ".join(map(str, steps))
    get_logger().info(f"Averaging {which}: step(s) {listed}.")
    return steps, f"These weights are the mean of {which}: step(s) {listed}."


def _load(source: RunModel, paths: list[Path | None]) -> tuple[Model, TextProcessor]:
    tokenizers: list[TextProcessor] = []

    def plain(path: Path | None) -> Model:
        # A model's modules refer to each other, so the one before would otherwise stay in memory.
        gc.collect()
        model, tokenizer = source.load(torch.float32, path)
        tokenizers[:] = [tokenizer]
        return merged(model, path or source.saved.name)

    return mean_of(paths, plain), tokenizers[0]


def _scored(
    source: RunModel, model: nn.Module, processor: TextProcessor, validation: list[Validation], which: str
) -> list[SplitScores]:
    scores = []
    for own in validation:
        if own.name == UNNAMED:
            source.check_corpus_is_known(processor)
        get_logger().info(f"Scoring the {which} model on the {len(own.rows):,} rows of {own.data}.")
        scores.append(own.score(model.to(source.device), processor, source.predictor_options))
    model.cpu()
    return scores


def _describe(
    source: RunModel, predictor: Predictor, draft: Path, target: Path, weights: str, scores: list[SplitScores]
) -> None:
    """Writes the card, and the record that lets s2strain use the folder with the run's settings."""
    saved, keys, settings = source.saved, source.keys, predictor.settings
    languages: Options = {key: keys.get(key) for key in HOW_TO_ASK if key != "source_prefix"}
    has_codes = hasattr(predictor.tokenizer, "src_lang")
    # Where the run leaves it open, the card's example is for its first corpus, as the generation config is.
    example = next(iter((saved.corpora or {}).values())) if left_open(saved.corpora, keys, has_codes) else {}
    ModelRecord(
        step=saved.step,
        last_step=saved.record.last_step if saved.record else saved.step,
        epoch=saved.record.epoch if saved.record else 0.0,
        source_prefix=predictor.source_prefix,
        max_source_length=predictor.max_source_length,
        max_target_length=keys.get("max_target_length"),
        seed=keys.get("seed"),
        corpora=saved.corpora,
        **languages,
    ).write(draft)
    on_hub = saved.base is not None and saved.base_is_on_hub
    Card(
        name=target.resolve().name,
        base=saved.base if on_hub else saved.base and Path(saved.base).resolve().name,
        base_on_hub=on_hub,
        weights=weights.strip(),
        data=saved.run.data_name("train") if saved.run else None,
        config=saved.config,
        settings={
            **{key: value for key, value in settings.items() if not key.endswith("_token_id")},
            **{key: value for key, value in languages.items() if value},
        },
        example=example,
        kind=Kind.of(base_model(predictor.model).config, saved.name),
        has_language_codes=has_codes,
        corpora=saved.corpora or {},
        scores=scores,
    ).save(draft / CARD)
