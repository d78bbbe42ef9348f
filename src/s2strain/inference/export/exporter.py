"""From a run's folder to the exported one."""

import gc
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from ...config.checks import check_names
from ...config.data import ReadingSettings
from ...config.inference import ValidationOptions
from ...config.job import UNNAMED, with_own_names
from ...config.values import as_data
from ...errors import InputError
from ...generation.options import checked_settings, generation_layers
from ...generation.settings import config_to_save, storable_options
from ...logs import get_logger, warn
from ...models.base import Model
from ...models.base_weights import Precision
from ...models.kinds import Kind
from ...models.multimodal import WHOLE_CLASS, is_multimodal
from ...models.saving import save_plain
from ...models.wrappers import TextProcessor, base_model
from ...runs.layout import CARD
from ...runs.records import ModelRecord
from ...runs.stored_run import StoredRun
from ...types import Options
from ..averaging import choose_checkpoints, mean_of
from ..predictor import Predictor
from ..run_data import corpora_of, data_name, should_fall, takes_audio
from ..run_model import RunModel, as_dtype, known_options
from .card import Card, SplitScores
from .folder import check_target, filling
from .scores import Validation, stored_scores, validation_scores
from .snippet import reasoning_markers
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
        mean_is_worse: Than that model, by the first metric.
    """

    folder: Path
    steps: list[int]
    scores: dict[str, float]
    scores_before: dict[str, float]
    mean_is_worse: bool = False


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
    options = with_own_names(options)
    data_keys = [*ValidationOptions.names(), *ReadingSettings.names()]
    check_names(options, [*known_options(), *data_keys])
    data = {key: as_data(options.pop(key)) for key in data_keys if key in options}
    average = None if average is None else str(average)
    if metric_for_best_model and not (average or "").strip().lower().startswith("best"):
        raise InputError("metric_for_best_model ranks checkpoints to average. Set average to best:N too.")
    precision = as_dtype("dtype", dtype)
    target = Path(folder).expanduser()
    source = RunModel.find(run, options)
    saved = source.saved
    check_target(target, [Path(saved.name), Path(source.options.base_model or saved.base or saved.name)], overwrite)
    parts, words = _choose_weights(source, average, metric_for_best_model)

    stored = saved.run or StoredRun(target / "no run")
    was_rounded = saved.record is not None and bool(saved.record.model_dtype or saved.record.load_in_4bit)
    is_runs = saved.is_final and not (was_rounded or average or data or source.given.keys() - _WITHOUT_EFFECT)
    scores = stored_scores(stored, saved.step) if is_runs and precision == torch.float32 else []
    validation = []
    if do_eval and not scores and (average or data or data_name(corpora_of(stored, "validation").values())):
        # A config's run records it, which saves loading the processor.
        is_audio = takes_audio(stored) if stored.values else source.kind() is Kind.SPEECH
        validation = Validation.find(stored, data, parts[-1].prompt, is_audio)
    before = _scored(source, *source.load(), validation, "unaveraged") if average and validation else []
    if stored.record is None and not stored.history and saved.record is not None:
        warn(f"{saved.name} is not its run's own folder, so the card will lack the base model and the data.")

    source = parts[-1]
    model, tokenizer = _load(parts)
    model.generation_config = checked_settings(model, generation_layers(model, source.generation)).config
    model.generation_config = config_to_save(model, None) or model.generation_config
    cast(model, precision)
    if validation:
        scores = _scored(source, model, tokenizer, validation, "exported")
    if not validation:
        source.warn_if_prefix_is_unknown(tokenizer)
    if saved.is_adapter:
        words += " The LoRA adapter is merged into the weights."
    if saved.record is not None and saved.record.load_in_4bit:
        words += " It was trained beside their 4-bit copy."
    if precision != torch.float32:
        words += f" The weights are stored in {str(precision).removeprefix('torch.')}."
    predictor = Predictor(model, tokenizer, **source.predictor_arguments)
    with filling(target) as draft:
        save_plain(model, tokenizer, draft)
        record = _record(source, predictor).describing(draft)
        _card(source, predictor, target, words, scores).save(draft / CARD)
        record.write(draft)
    steps = [part.saved.step for part in parts if part.saved.step]
    exported = validation_scores(scores)
    unaveraged = validation_scores(before)
    return Export(target, steps, exported, unaveraged, bool(unaveraged) and _is_worse(stored, exported, unaveraged))


def _is_worse(run: StoredRun, scores: dict[str, float], others: dict[str, float]) -> bool:
    key = next(iter(scores)).replace("rouge1", "rougeL")
    change = scores[key] - others[key]
    return change > 0 if should_fall(run, key) else change < 0


def _choose_weights(source: RunModel, average: str | None, metric: str | None) -> tuple[list[RunModel], str]:
    """In the order of their steps, with a sentence for the card."""
    saved = source.saved
    if not average:
        chosen_by = saved.record and saved.record.chosen_by
        why = f", the best by {chosen_by.removeprefix('eval_')}" if chosen_by else ""
        return [source], f"These are the weights of step {saved.step:,}{why}." if saved.step else ""
    if saved.run is None or not (saved.run.values or saved.run.checkpoints):
        raise InputError(f"{saved.name} is no run's folder, so it has no checkpoints to average.")
    steps, which = choose_checkpoints(saved.run, average, metric)
    parts = [source.at(path) for path in steps.values()]
    for part in parts:
        for key in _differences(part, parts[-1]):
            raise InputError(
                f"Steps {part.saved.step} and {parts[-1].saved.step} were trained with different values of {key}. "
                f"Average fewer, or give the {key} for their mean."
            )
    listed = ", ".join(map(str, steps))
    get_logger().info(f"Averaging {which}: step(s) {listed}.")
    return parts, f"These weights are the mean of {which}: step(s) {listed}."


def _differences(first: RunModel, second: RunModel) -> list[str]:
    if first.saved.record is None or second.saved.record is None:
        return []
    return [key for key in first.saved.record.differences(second.saved.record) if key not in first.given]


def _load(parts: list[RunModel]) -> tuple[Model, TextProcessor]:
    tokenizers: list[TextProcessor] = []

    def plain(name: str) -> Model:
        # A model's modules refer to each other, so the one before would otherwise stay in memory.
        gc.collect()
        model, tokenizer = by_name[name].load(Precision())
        tokenizers[:] = [tokenizer]
        return merged(model, name)

    by_name = {part.saved.name: part for part in parts}
    return mean_of(list(by_name), plain), tokenizers[0]


def _scored(
    source: RunModel, model: nn.Module, processor: TextProcessor, validation: list[Validation], which: str
) -> list[SplitScores]:
    scores = []
    for own in validation:
        if own.name == UNNAMED:
            source.check_prompt_is_known(processor)
        get_logger().info(f"Scoring the {which} model on the {len(own.rows):,} rows of {own.data}.")
        scores.append(own.score(model.to(source.device), processor, source.predictor_arguments))
    model.cpu()
    return scores


def _record(source: RunModel, predictor: Predictor) -> ModelRecord:
    """It lets s2strain use the folder with the run's settings."""
    record = source.saved.record or ModelRecord()
    given = generation_layers(predictor.model, source.generation)
    return record.updated(
        {
            **dict(source.prompt),
            "max_source_length": predictor.max_source_length,
            "truncation": predictor.row_format.options.truncation,
            "model_dtype": None,
            "load_in_4bit": False,
            "forced_bos_token": source.options.forced_bos_token,
            "seed": source.options.seed,
            "generation": storable_options(record.generation, *given),
            "last_step": record.last_step or record.step,
        }
    )


def _card(source: RunModel, predictor: Predictor, target: Path, weights: str, scores: list[SplitScores]) -> Card:
    saved = source.saved
    # Where the run leaves it open, the card's example is for its first corpus, as the generation config is.
    example = next(iter(saved.corpora.values())).known() if source.ambiguous_keys(predictor.tokenizer) else {}
    settings: Options = {key: value for key, value in predictor.settings.items() if not key.endswith("_token_id")}
    base = saved.base
    if base is not None and not saved.base_is_on_hub:
        base = Path(base).resolve().name
    config = base_model(predictor.model).config
    kind = Kind.of(config, saved.name)
    # The config then describes only a part of the training.
    is_jobs = saved.run is not None and not (saved.run.record and saved.run.record.has_script_steps)
    return Card(
        name=target.resolve().name,
        base=base,
        base_on_hub=saved.base_is_on_hub,
        weights=weights.strip(),
        data=data_name(corpora_of(saved.run, "train").values()) if saved.run and is_jobs else None,
        config=saved.config.values if is_jobs else {},
        settings={
            **settings,
            **source.prompt.known(),
            "source_template": saved.record and saved.record.source_template,
        },
        example=example,
        kind=kind,
        loader=WHOLE_CLASS if is_multimodal(config) else kind.value,
        source_code=getattr(predictor.tokenizer, "src_lang", None),
        reasoning=reasoning_markers(predictor.tokenizer),
        corpora={name: own.known() for name, own in saved.corpora.items()},
        scores=scores,
    )
