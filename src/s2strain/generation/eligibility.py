"""Whether a decoder of ours computes what a model's own forward and ``generate`` do."""

from typing import cast
from weakref import WeakKeyDictionary

import numpy as np
import torch
from accelerate.utils.memory import should_reduce_batch_size
from torch import Tensor, nn
from transformers import GenerationConfig
from transformers.modeling_outputs import BaseModelOutput

from ..backends import Backend
from ..models import LayeredAdapter, NotApplicable, adapter_for
from ..models.base import Model
from ..models.eligibility import check_hooks_exist, check_plain_wrapper, layered_adapter
from ..models.llama import Llama
from ..models.wrappers import adapts_each_row, has_user_hooks, is_overridden, is_sharded, unwrap
from ..types import Options
from ..upstream.hooks import Feature
from ..upstream.internals import GENERATION_LOOPS, greedy_logits, has_own_loop
from .causal import CausalDecoder, PromptReader
from .decoder import CrossDecoder, Decoder
from .forward import ForwardDecoder, before_first_step
from .rows import Compaction
from .stack import DecoderStack
from .step_runner import LazyRunner, StepRunner

_STEPS = 4
_WITHOUT_CACHE = {"use_cache": False, "return_dict": True}
_agrees: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()
_forward_faults: WeakKeyDictionary[nn.Module, dict[frozenset[str], str | None]] = WeakKeyDictionary()


def check_search(model: nn.Module) -> None:
    """Raises ``NotApplicable`` unless our search may take the place of the loop in this model's ``generate``."""
    check_hooks_exist(Feature.FAST_DECODER)
    base = adapter_for(model).model
    if is_sharded(model):
        raise NotApplicable("the weights are sharded")
    check_plain_wrapper(model)
    if adapts_each_row(model):
        raise NotApplicable("the adapter treats each row in its own way")
    for owner in (unwrap(model), base):
        for method in GENERATION_LOOPS:
            if is_overridden(owner, method):
                raise NotApplicable(f"{type(owner).__name__}.{method} is overridden")
    if "text" not in getattr(base, "output_modalities", "text"):
        raise NotApplicable(f"{type(base).__name__} does not generate text")
    if has_own_loop(base):
        raise NotApplicable(f"{type(base).__name__} has a generation loop of its own")
    for name, module in base.named_modules():
        if has_user_hooks(module):
            raise NotApplicable(f"{name or type(base).__name__} has a forward hook")


def checked_adapter(model: nn.Module, backend: Backend, room: int) -> LayeredAdapter:
    """Raises ``NotApplicable`` unless a step through the adapter's layers gives this model's logits."""
    adapter = layered_adapter(model)
    base = adapter.model
    if is_overridden(base, "prepare_inputs_for_generation"):
        raise NotApplicable(f"{type(base).__name__}.prepare_inputs_for_generation is overridden")
    for name, module in base.named_modules():
        # Leaves, such as a quantised Linear or a fused norm, are called as they are.
        if next(module.children(), None) is not None and is_overridden(module, "forward"):
            raise NotApplicable(f"the forward of {name} is overridden")
    try:
        # At every evaluation, since the model may have been edited, unless that could cost a compilation.
        if not backend.fixed_shapes or model not in _agrees:
            _agrees[model] = _agrees_with_forward(DecoderStack(adapter, room), backend)
    except (AttributeError, TypeError, ValueError) as error:
        raise NotApplicable(f"{type(base).__name__} is not laid out as expected ({error})") from error
    if not _agrees[model]:
        raise NotApplicable(f"its logits differ from those of {type(base).__name__}.forward")
    return adapter


@torch.no_grad()
def _agrees_with_forward(stack: DecoderStack, backend: Backend) -> bool:
    """Upstream may change a model's arithmetic in any release, so compare a few steps on made-up tokens."""
    adapter = stack.adapter
    model = adapter.model
    runner = LazyRunner(backend.flush) if backend.fixed_shapes else StepRunner()
    generator = torch.Generator().manual_seed(0)
    target = _made_up_tokens(adapter, generator)
    decoder: Decoder
    if isinstance(adapter, Llama):
        first = 1
        real = torch.ones_like(target, dtype=torch.bool)
        wanted = model(input_ids=target, attention_mask=real.long(), **_WITHOUT_CACHE).logits[:, first:]
        prompts = PromptReader(stack, target[:, :2], real[:, :2], torch.tensor([2, 2]), None, 2)
        decoder = CausalDecoder(prompts, np.arange(2), 2, 1, _STEPS + 1, runner)
    else:
        first = 0
        # The second row ends in padding, if the model can mask it.
        last = int("attention_mask" in adapter.encoder_ignores)
        mask = torch.tensor([[1] * _STEPS, [1] * (_STEPS - 1) + [last]]).to(model.device)
        states = torch.randn(2, _STEPS, model.config.d_model, generator=generator).to(model.device, model.dtype)
        source = {"encoder_outputs": BaseModelOutput(last_hidden_state=states), "attention_mask": mask}
        wanted = model(**source, decoder_input_ids=target, **_WITHOUT_CACHE).logits
        decoder = CrossDecoder(stack, states, mask.bool(), target[:, :1], 1, _STEPS, runner)
    logits = []
    for index in range(first, _STEPS):
        decoder.prepare(index)
        logits.append(decoder.step(target.unsqueeze(1), torch.tensor([index]).to(model.device)))
    actual = torch.cat(logits, 1)
    backend.flush()
    return _alike(actual, wanted, model, rounds=backend.fixed_shapes)


def _made_up_tokens(adapter: LayeredAdapter, generator: torch.Generator) -> Tensor:
    """Two rows without padding."""
    model = adapter.model
    vocabulary = min(cast(Tensor, model.get_input_embeddings().weight).shape[0], adapter.head.weight.shape[0])
    tokens = torch.randint(vocabulary, (2, _STEPS), generator=generator)
    pad = getattr(model.config, "pad_token_id", None)
    if pad is not None:
        tokens[tokens == pad] = (pad + 1) % vocabulary
    return tokens.to(model.device)


def check_forward(model: Model, config: GenerationConfig, prompts: Tensor, state: Options) -> None:
    """Raises ``NotApplicable`` unless ``ForwardDecoder`` gives upstream's logits, while rows move and leave."""
    faults = _forward_faults.setdefault(model, {})
    names = frozenset(state)
    if names not in faults:
        faults[names] = _forward_fault(model, config, prompts, state)
    if faults[names] is not None:
        raise NotApplicable(faults[names])


def _forward_fault(model: Model, config: GenerationConfig, prompts: Tensor, state: Options) -> str | None:
    try:
        if _agrees_with_generate(model, config, prompts, state):
            return None
    except Exception as error:
        if isinstance(error, NotApplicable) or should_reduce_batch_size(error):
            raise
        return f"rows cannot leave a batch of {type(model).__name__} ({error!r})"
    return f"the logits of {type(model).__name__} change when a row leaves the batch"


def _agrees_with_generate(model: Model, config: GenerationConfig, prompts: Tensor, state: Options) -> bool:
    size, width = prompts.shape
    rows = torch.tensor([0, size // 2, size - 1], device=prompts.device)
    length = min(width + _STEPS - 1, config.max_length)
    history, wanted = greedy_logits(model, prompts[rows], config, length, before_first_step(state, rows, size))
    decoder = ForwardDecoder(model, config, prompts[rows], before_first_step(state, rows, size), 1)
    kept = np.arange(len(rows))
    actual = []
    expected = []
    for index, logits in enumerate(wanted, width - 1):
        decoder.prepare(index)
        actual.append(decoder.step(history[kept].unsqueeze(1), rows[:1]).squeeze(1))
        expected.append(logits[kept])
        if len(kept) > 1:
            compaction = Compaction.keeping(np.arange(len(kept)) > 0, prompts.device)
            decoder.compact(compaction)
            kept = kept[compaction.kept]
    return _alike(torch.cat(actual), torch.cat(expected), model, rounds=False)


def _alike(actual: Tensor, wanted: Tensor, model: Model, rounds: bool) -> bool:
    """TPUs and TF32 round the inputs of a float32 product, so those count as low precision too."""
    actual = actual.cpu().float()
    wanted = wanted.cpu().float()
    in_half = model.dtype.itemsize < 4 or torch.is_autocast_enabled(model.device.type)
    in_tf32 = model.device.type == "cuda" and _allows_tf32()
    tolerance = 0.1 if rounds or in_half or in_tf32 else 1e-3
    finite = wanted.isfinite()
    error = (actual - wanted)[finite].norm()
    spread = (wanted[finite] - wanted[finite].mean()).norm()
    return bool(error <= tolerance * spread)


def _allows_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    if hasattr(matmul, "fp32_precision"):
        return matmul.fp32_precision == "tf32"
    return matmul.allow_tf32
