"""What can be said of a set-up before any step runs."""

from collections.abc import Mapping
from typing import cast

from accelerate.utils import FullyShardedDataParallelPlugin
from torch import nn
from transformers import DataCollatorForSeq2Seq, PreTrainedTokenizerBase
from transformers.trainer_pt_utils import AcceleratorConfig
from transformers.training_args import OptimizerNames

from ..arguments import Seq2SeqTrainingArguments
from ..batching.checks import check_data
from ..batching.mixture import check_corpora, is_mixture
from ..data.formats.speech import SpeechCollator
from ..errors import InputError
from ..logs import warn
from ..models import adapter_for
from ..models.wrappers import TextProcessor, is_compiled, is_sharded
from ..types import Collator, Rows
from ..upstream.hooks import Feature, require_hooks


def default_collator(model: nn.Module, processing_class: object, has_clips: bool) -> Collator | None:
    """Upstream's does not pad labels, and so fails on targets of different lengths."""
    if has_clips:
        return SpeechCollator(cast(TextProcessor, processing_class))
    if isinstance(processing_class, PreTrainedTokenizerBase) and adapter_for(model).can_generate:
        return DataCollatorForSeq2Seq(processing_class)
    return None


def check_set_up(args: Seq2SeqTrainingArguments, model: nn.Module, ranks_per_batch: int) -> None:
    adapter = adapter_for(model)
    if args.push_to_hub:
        require_hooks(Feature.PUSHING)
    if ranks_per_batch > 1:
        raise InputError(
            "s2strain gives each rank its own batches, so tensor, context and sequence parallelism would hang. "
            "Use DDP, FSDP or DeepSpeed ZeRO."
        )
    if args.predict_with_generate and not hasattr(adapter.model, "generate"):
        raise InputError(f"predict_with_generate is set, but {type(adapter.model).__name__} has no generate method.")
    if (args.fp16 or args.fp16_full_eval) and adapter.overflows_in_fp16:
        warn("T5 models often overflow in fp16, which gives NaN losses and empty outputs. Use bf16 or float32.")
    # Upstream leaves a quantised model on its card.
    if args.n_gpu > 1 and not any(getattr(adapter.model, f"is_loaded_in_{bits}bit", False) for bits in (4, 8)):
        warn(
            f"This process drives {args.n_gpu} GPUs through DataParallel, and generates on one of them. "
            f"It is much faster to launch with: torchrun --nproc_per_node {args.n_gpu}"
        )


def check_mixture(dataset: Rows | Mapping[str, Rows], args: Seq2SeqTrainingArguments, own_sampler: bool) -> None:
    """Refuses a mixture that could not be followed, and options for one that is not there."""
    if not is_mixture(dataset):
        if args.dataset_weights is not None or args.sampling_temperature is not None:
            raise InputError(
                "dataset_weights and sampling_temperature need several corpora: train_dataset={name: data}."
            )
        return
    check_corpora(dataset, args.dataset_weights is not None)
    if own_sampler or args.train_sampling_strategy != "random":
        raise InputError("A mixture chooses its own rows. Drop train_sampling_strategy or your _get_train_sampler.")
    if cast(AcceleratorConfig, args.accelerator_config).split_batches:
        raise InputError("A mixture plans whole batches for each device: turn split_batches off.")


def evaluation_sets(eval_dataset: Rows | dict[str, Rows] | None, collator: Collator) -> dict[str, Rows]:
    """The sets that training will evaluate, checked, by the prefix of their keys."""
    if eval_dataset is None or (isinstance(eval_dataset, dict) and not eval_dataset):
        raise InputError("The arguments ask for evaluation, but there is no eval_dataset. Pass one, or turn it off.")
    if not isinstance(eval_dataset, dict):
        check_data(eval_dataset, "evaluation", collator)
        return {"eval": eval_dataset}
    for name, dataset in eval_dataset.items():
        check_data(dataset, name, collator)
    return {f"eval_{name}": dataset for name, dataset in eval_dataset.items()}


def lean_loss_obstacle(args: Seq2SeqTrainingArguments, model: nn.Module) -> str | None:
    if is_sharded(model):
        return "the weights are sharded"
    return "the model is compiled" if args.torch_compile or is_compiled(model) else None


def check_fsdp(
    args: Seq2SeqTrainingArguments, fsdp: FullyShardedDataParallelPlugin | None, hangs_in_saving: bool
) -> None:
    if fsdp is not None and fsdp.fsdp_version == 2 and args.optim == OptimizerNames.ADAFACTOR:
        raise InputError("Adafactor's factored moments cannot be sharded by FSDP2. Use optim='adamw_torch'.")
    if hangs_in_saving and args.save_strategy != "no":
        raise InputError(
            "Under FSDP1, PEFT hangs when it writes a checkpoint with modules_to_save. Set version: 2 in fsdp_config."
        )


def check_not_wrapped_inside(model: nn.Module) -> None:
    kinds = [type(module).__name__ for module in model.modules()]
    if "FullyShardedDataParallel" in kinds and "FullyShardedDataParallel" not in kinds[: 1 + is_compiled(model)]:
        raise InputError(
            "FSDP1 has sharded this model for another trainer. Pass that trainer's `model`, load the model again, or "
            "set version: 2 in fsdp_config."
        )
