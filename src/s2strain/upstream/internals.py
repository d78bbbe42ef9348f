"""Reads of private attributes, each under a name that says what it tells."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin, LogitsProcessorList, MaxLengthCriteria, StoppingCriteriaList

from ..errors import checking_input
from ..types import Nested
from .hooks import Feature, require_hooks

if TYPE_CHECKING:
    from datasets import Dataset
    from transformers.models.t5.modeling_t5 import T5Attention

    from ..models.base import Model

GenerationState = dict[str, Nested]
GENERATION_LOOPS = ("generate", "_sample", "_beam_search")


def forget_preparation(model: nn.Module) -> bool:
    """Let accelerate prepare ``model`` again. Returns whether it had."""
    require_hooks(Feature.DDP)
    # Wrappers such as PEFT's answer with the mark of the model inside them.
    marks = [vars(module).pop("_is_accelerate_prepared", False) for module in model.modules()]
    return any(marks)


def drop_hub_kernels(model: nn.Module) -> None:
    """``from_pretrained`` turns them on. They are then chosen anew at each change of mode, and XLA has none."""
    for module in model.modules():
        if getattr(module, "_use_kernels", False):
            # Turning them off asks for the device too.
            vars(module)["_kernels_device"] = torch.device("cpu")
            setattr(module, "use_kernels", False)  # noqa: B010
            del vars(module)["_kernels_device"]


def close_capture_pool(device: torch.device, pool: tuple[int, int]) -> None:
    """Up to torch 2.12 a failed capture leaves the allocator capturing, and it can then free no cached memory."""
    names = vars(torch._C)
    end = names.get("_cuda_endAllocateToPool") or names.get("_cuda_endAllocateCurrentStreamToPool")
    release = names.get("_cuda_releasePool")
    if end is None or release is None:
        return
    try:
        end(device.index, pool)
    except RuntimeError:
        # torch has closed the pool itself, and a second release could abort the process.
        return
    release(device.index, pool)


def onednn_linear(rows: Tensor, weight: Tensor) -> Tensor:
    """What torch's compiler calls for a linear layer on a CPU."""
    return torch.ops.mkldnn._linear_pointwise(rows.contiguous(), weight.contiguous(), None, "none", [], "")


def has_onednn_linear() -> bool:
    return torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def scale_in_place(tensors: list[Tensor], factor: float) -> None:
    """In a few kernels, however many tensors there are."""
    torch._foreach_mul_(tensors, factor)


def attention_name(config: object) -> str:
    return getattr(config, "_attn_implementation", None) or "eager"


def changes_in_place(tensor: Tensor) -> int:
    return tensor._version


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def forward_hooks(module: nn.Module) -> list[Callable[..., object]]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def has_accelerate_hook(module: nn.Module) -> bool:
    """Such a hook may move the module's weights or inputs at each call."""
    return hasattr(module, "_hf_hook")


def has_autocast_forward(model: nn.Module) -> bool:
    """Whether accelerate has put mixed precision around this module's own ``forward``."""
    return "_original_forward" in vars(model)


def runs_hub_kernel(module: nn.Module) -> bool:
    """Whether its ``forward`` is one from the Hub, which computes what its class's does."""
    repository = vars(module).get("_kernel_repo")
    if repository is None:
        return False
    # The mark stays when a user replaces the forward again.
    layer = getattr(module.forward, "__qualname__", "").removesuffix(".forward")
    return layer == getattr(repository, "layer_name", None)


def innermost_function(function: Callable[..., object]) -> Callable[..., object]:
    """The function under every decorator and binding, such as accelerate's mixed-precision wrappers."""
    while True:
        inner = getattr(function, "__func__", None) or inspect.unwrap(function)
        if isinstance(inner, partial):
            inner = inner.func
        if inner is function:
            return function
        function = inner


def without_compile(model: nn.Module) -> nn.Module:
    inner = vars(model).get("_modules", {}).get("_orig_mod", model)
    if type(inner).__name__ == "OptimizedModule":
        require_hooks(Feature.COMPILE)
    return inner


def arrow_row_numbers(dataset: "Dataset") -> np.ndarray | None:
    """Which rows of its table a shuffled or filtered ``datasets.Dataset`` shows; ``None`` for all, in order."""
    if dataset._indices is None:
        return None
    return dataset._indices.column(0).to_numpy()


def is_split_by_node(stream: object) -> bool:
    """Whether ``datasets.distributed.split_dataset_by_node`` already gave this rank its own share."""
    if type(stream).__module__.startswith("datasets."):
        require_hooks(Feature.SPLIT_STREAMS)
    return getattr(stream, "_distributed", None) is not None


def is_zero3_parameter(parameter: nn.Parameter) -> bool:
    return hasattr(parameter, "ds_id")


def gathered_for_editing(parameters: list[nn.Parameter]) -> AbstractContextManager[object]:
    """Within the block they are whole, also if ZeRO-3 has sharded them on loading. Rank 0's changes are kept."""
    if not any(map(is_zero3_parameter, parameters)):
        return nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters(parameters, modifier_rank=0)


def local_part(parameter: nn.Parameter) -> Tensor:
    """This rank's shard of a weight under ZeRO-3 or FSDP2, or all of it."""
    if is_zero3_parameter(parameter):
        return vars(parameter)["ds_tensor"]
    return parameter.to_local() if hasattr(parameter, "to_local") else parameter


def t5_distance_buckets(attention: "T5Attention", distances: Tensor) -> Tensor:
    return attention._relative_position_bucket(
        -distances,
        bidirectional=False,
        num_buckets=attention.relative_attention_num_buckets,
        max_distance=attention.relative_attention_max_distance,
    )


def explicit_generation_options(config: GenerationConfig) -> dict[str, object]:
    """The options that someone set on a ``GenerationConfig``; the others are ``None``."""
    return {
        name: value
        for name, value in vars(config).items()
        if value is not None and not name.startswith("_") and name != "transformers_version"
    }


def has_own_loop(model: "Model") -> bool:
    """Or its own handling of the loop's state, as in models that go on reading sound while they generate."""
    names = ("_sample", "_beam_search", "_prepare_model_inputs")
    own = any(getattr(type(model), name, None) is not getattr(GenerationMixin, name) for name in names)
    return own or hasattr(model, "_reorder_cache")


def first_step(
    model: "Model", prompts: Tensor, config: GenerationConfig, state: GenerationState
) -> tuple[Tensor, GenerationState]:
    """The next token's logits, and what ``generate`` would carry on to its next step."""
    return _after_step(model, model._prefill(prompts, config, state), state)  # type: ignore[misc, arg-type]


def next_step(model: "Model", tokens: Tensor, state: GenerationState) -> tuple[Tensor, GenerationState]:
    inputs = model.prepare_inputs_for_generation(tokens, next_sequence_length=1, **state)
    return _after_step(model, model(**inputs, return_dict=True), state)


def _after_step(model: "Model", outputs: Nested, state: GenerationState) -> tuple[Tensor, GenerationState]:
    is_encoder_decoder = model.config.is_encoder_decoder
    state = model._update_model_kwargs_for_generation(outputs, state, is_encoder_decoder=is_encoder_decoder)
    return outputs.logits[:, -1], state


def greedy_logits(
    model: "Model", prompts: Tensor, config: GenerationConfig, length: int, state: GenerationState
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Upstream's own loop without processors, up to ``length``: the sequences, and each step's logits."""
    config = copy.copy(config)
    config.do_sample = False
    config.return_dict_in_generate = True
    config.output_logits = True
    stop = StoppingCriteriaList([MaxLengthCriteria(length)])
    output: Nested = model._sample(prompts, LogitsProcessorList(), stop, config, **state)  # type: ignore[misc, arg-type]
    return output.sequences, output.logits


class NoBatches:
    """Stands in for a loader, so that upstream's evaluation loop prepares the model and evaluates nothing."""

    def __init__(self, loader: object) -> None:
        self._loader = loader
        self.dataset = getattr(loader, "dataset", None)

    def __iter__(self) -> Iterator[object]:
        return iter(())

    def __len__(self) -> int:
        # A TypeError is how upstream learns that a loader has no length.
        return len(self._loader)  # type: ignore[arg-type]


@checking_input()
def as_generation_config(given: object) -> GenerationConfig | None:
    """From its options, or as the argument ``generation_config`` takes it."""
    if isinstance(given, dict):
        return GenerationConfig(**given)
    if not isinstance(given, str | GenerationConfig):
        return None
    from transformers import Seq2SeqTrainer

    return Seq2SeqTrainer.load_generation_config(given)


def float32_modules(model: "Model", dtype: torch.dtype) -> set[str]:
    """The names of the modules that ``from_pretrained`` would not cast to ``dtype``."""
    require_hooks(Feature.CASTING)
    names = set(model._keep_in_fp32_modules_strict or ())
    if dtype == torch.float16:
        names.update(model._keep_in_fp32_modules or ())
    return names
