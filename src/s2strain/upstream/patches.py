"""Where upstream offers no hook, one object gets another attribute for the length of a block. Each patch says why."""

import glob
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from logging import LogRecord, getLogger
from pathlib import Path
from typing import cast

import torch
from torch import nn
from transformers import GenerationConfig, PreTrainedModel, Trainer, TrainingArguments, masking_utils
from transformers.utils import logging
from transformers.utils.hub import hf_api

from .threads import shadow_in_thread

Patch = AbstractContextManager[None]
_ABSENT = object()


@contextmanager
def shadow(owner: object, **values: object) -> Iterator[None]:
    """For an object of one rank's. Refuses a name that it does not have, since that patch would do nothing."""
    for name in values:
        if not hasattr(owner, name):
            raise AttributeError(f"s2strain cannot patch {name}: {type(owner).__name__} has no such attribute.")
    before = {name: vars(owner).get(name, _ABSENT) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is _ABSENT:
                vars(owner).pop(name, None)
            else:
                vars(owner)[name] = value


# The arguments


def without_options_that_we_handle(args: TrainingArguments) -> Patch:
    """Upstream would replace the model's generation config, and listen for SIGTERM on each rank alone."""
    return shadow(args, generation_config=None, enable_jit_checkpoint=False)


def every_row_in_order(args: TrainingArguments) -> Patch:
    """Upstream applies these two options of training to evaluation too."""
    return shadow(args, dataloader_drop_last=False, train_sampling_strategy="random")


def nonfinite_filter(args: TrainingArguments, enabled: bool) -> Patch:
    """Upstream's filter reads each micro-batch's loss back from the device, so it is off while steps run."""
    return shadow(args, logging_nan_inf_filter=enabled)


def restorable_device(args: TrainingArguments) -> Patch:
    """5.17 loads a CPU rank's optimizer onto ``cpu:0``, which ``torch.load`` refuses."""
    return shadow(args, _setup_devices=torch.device("cpu") if args.device.type == "cpu" else args.device)


def without_default_run_name(args: TrainingArguments) -> Patch:
    """Upstream warns about a W&B run that is named after its folder, which is our default."""
    return shadow(args, run_name=None if args.run_name == args.output_dir else args.run_name)


# The trainer


def collating_with(trainer: Trainer, collator: Callable[..., object]) -> Patch:
    """Upstream builds its loader from the attribute, which users expect to remain their own collator."""
    return shadow(trainer, data_collator=collator)


def computing_loss_with(trainer: Trainer, compute_loss: Callable[..., object]) -> Patch:
    """Upstream's steps call ``compute_loss`` and use its result at once, with no hook between."""
    return shadow(trainer, compute_loss=compute_loss)


def inputs_already_prepared(trainer: Trainer) -> Patch:
    """A subclass's ``_prepare_inputs`` may change a batch, and must see it once."""
    return shadow(trainer, _prepare_inputs=dict)


def without_division_by_accumulation(trainer: Trainer, unseen: bool) -> Patch:
    """A micro-batch's loss comes already weighted by its share of the step.

    If no ``compute_loss`` of the user's would see it, upstream is also told to spare the division by 1.
    """
    spared = {"model_accepts_loss_kwargs": True} if unseen else {}
    return shadow(trainer, current_gradient_accumulation_steps=1, **spared)


def with_model(trainer: Trainer, model: nn.Module) -> Patch:
    """Subclasses use these attributes as often as the model that their method is given."""
    return shadow(trainer, model=model, model_wrapped=model)


def checkpoints_under(trainer: Trainer, folder: Path) -> Patch:
    """Upstream saves, pushes and deletes checkpoints in one go. In another folder it finds none of the run's."""
    return shadow(trainer, _get_output_dir=lambda trial: str(folder), _push_from_checkpoint=lambda checkpoint: None)


def uploading_only(allowed: Callable[[Path], Iterable[str]]) -> Patch:
    """Upstream pushes whole folders to the Hub, and has no option to name the files."""

    def wrap(upload: Callable[..., object]) -> Callable[..., object]:
        def limited(*, folder_path: str, **options: object) -> object:
            patterns = [glob.escape(name) for name in allowed(Path(folder_path))]
            return upload(folder_path=folder_path, allow_patterns=patterns, **options)

        return limited

    return shadow_in_thread(hf_api(), "upload_folder", wrap)


@contextmanager
def without_logging(trainer: Trainer) -> Iterator[None]:
    """Upstream's ``evaluate`` also logs its scores and hands them to early stopping, as those of the current step."""
    with (
        shadow(trainer, log=lambda *args, **kwargs: None),
        shadow(trainer.callback_handler, on_evaluate=lambda args, state, control, metrics, **kwargs: control),
    ):
        yield


# Models


def without_tying(model: nn.Module) -> Patch:
    return shadow(model, tie_weights=lambda *args, **kwargs: None)


def saving_embeddings(model: nn.Module, whole: bool) -> Patch:
    """PEFT goes by whether they have grown, and not by whether the adapter has their new rows."""
    return shadow(
        model, save_pretrained=partial(cast(Callable[..., None], model.save_pretrained), save_embedding_layers=whole)
    )


def with_generation_config(model: nn.Module, config: GenerationConfig) -> Patch:
    """``generate`` fills an unset option from the model's own config, and ``save_pretrained`` writes that one."""
    return shadow(model, generation_config=config)


def with_cache_enabled(model: PreTrainedModel) -> Patch:
    """Upstream turns the cache off in the config for training, and would save it so."""
    return shadow(model.config, use_cache=True) if hasattr(model.config, "use_cache") else nullcontext()


def saving_every_weight(model: nn.Module) -> Patch:
    """Marian leaves its positions out as constants, although a loaded one trains them."""
    if not getattr(model, "_keys_to_ignore_on_save", None):
        return nullcontext()
    return shadow(model, _keys_to_ignore_on_save=set())


def saving_on_this_rank(model: nn.Module) -> Patch:
    """``save_pretrained`` writes weights on world rank 0 only, whatever the trainer tells it."""
    return shadow(model, should_save_on_this_rank=bool) if isinstance(model, PreTrainedModel) else nullcontext()


def without_progress_bars() -> Patch:
    """``save_pretrained`` draws one also into a file."""
    return shadow_in_thread(logging, "tqdm", lambda bar: lambda *args, **own: bar(*args, **{**own, "disable": True}))


def replacing_forward(layer: nn.Module, forward: Callable[..., object]) -> Patch:
    """A hook can change a layer's result, but cannot spare the work of computing it."""
    return shadow(layer, forward=forward)


def intercepting_calls(module: nn.Module, wrap: Callable[[Callable[..., object]], Callable[..., object]]) -> Patch:
    """Wraps ``module(...)``, hooks included, and leaves the signature of ``forward`` for ``generate`` to inspect."""
    return shadow(module, _call_impl=wrap(module._call_impl))


def is_intercepted(module: nn.Module) -> bool:
    return "_call_impl" in vars(module)


def masks_unread(device_type: str) -> Patch:
    """Upstream reads each attention mask to see whether it can drop it, unless it believes that it is being traced."""

    def wrap(is_tracing: Callable[..., object]) -> Callable[..., object]:
        return lambda mask=None: (mask is not None and mask.device.type == device_type) or is_tracing(mask)

    return shadow_in_thread(masking_utils, "is_tracing", wrap)


@contextmanager
def without_whispers_false_alarms() -> Iterator[None]:
    """Whisper's ``generate`` is warned of how it calls upstream's own, which no user can change."""
    starts = ("Passing `generation_config` together", "The attention mask is not set", "Both `max_new_tokens`")

    def keeps(record: LogRecord) -> bool:
        return not record.getMessage().startswith(starts)

    logger = getLogger("transformers.generation.utils")
    logger.addFilter(keeps)
    try:
        yield
    finally:
        logger.removeFilter(keeps)
