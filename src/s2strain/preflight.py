"""What can be said of a set-up before any step runs."""

from typing import Any

from transformers import PreTrainedTokenizerBase

from .batching.checks import check_data
from .introspection import base_model, can_generate, is_sharded
from .logs import warn


def needs_seq2seq_collator(model: Any, processing_class: Any) -> bool:
    """Upstream's default collator does not pad labels, and so fails on targets of different lengths."""
    return isinstance(processing_class, PreTrainedTokenizerBase) and can_generate(model)


def check_set_up(args: Any, model: Any, ranks_per_batch: int) -> None:
    base = base_model(model)
    if ranks_per_batch > 1:
        raise ValueError(
            "s2strain gives each rank its own batches, so tensor, context and sequence parallelism would hang. "
            "Use DDP, FSDP or DeepSpeed ZeRO."
        )
    if args.predict_with_generate and not hasattr(base, "generate"):
        raise ValueError(f"predict_with_generate is set, but {type(base).__name__} has no generate method.")
    if (args.fp16 or args.fp16_full_eval) and "t5" in getattr(getattr(base, "config", None), "model_type", ""):
        warn("T5 models often overflow in fp16, which gives NaN losses and empty outputs. Use bf16 or float32.")
    if args.n_gpu > 1:
        warn(
            f"This process drives {args.n_gpu} GPUs through DataParallel, and generates on one of them. "
            f"It is much faster to launch with: torchrun --nproc_per_node {args.n_gpu}"
        )


def evaluation_sets(eval_dataset: Any, collator: Any) -> dict[str, Any]:
    """The sets that training will evaluate, checked, by the prefix of their keys."""
    if eval_dataset is None or (isinstance(eval_dataset, dict) and not eval_dataset):
        raise ValueError("The arguments ask for evaluation, but there is no eval_dataset. Pass one, or turn it off.")
    named = isinstance(eval_dataset, dict)
    sets = eval_dataset if named else {"evaluation": eval_dataset}
    for name, dataset in sets.items():
        check_data(dataset, name, collator)
    return {f"eval_{name}" if named else "eval": dataset for name, dataset in sets.items()}


def lean_loss_obstacle(args: Any, model: Any, shards_later: bool) -> str | None:
    if shards_later or is_sharded(model):
        return "the weights are sharded"
    return "the model is compiled" if args.torch_compile or hasattr(model, "_orig_mod") else None
