"""Weights that need neither PEFT nor s2strain."""

import warnings

import torch
from torch import Tensor, nn

from ...errors import InputError
from ...models.base import Model
from ...models.wrappers import base_model, learns_prompts
from ...upstream.internals import float32_modules


@torch.no_grad()
def _probe(model: nn.Module) -> Tensor:
    """Logits for a row that any vocabulary has."""
    base = base_model(model)
    config = base.config
    ids = torch.arange(4, 12, device=base.device).unsqueeze(0)
    inputs = {"input_ids": ids}
    if base.main_input_name == "input_features":
        frames = torch.arange(config.num_mel_bins * 2 * config.max_source_positions, device=base.device)
        inputs = {"input_features": frames.sin().view(1, config.num_mel_bins, -1).to(base.dtype)}
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids
    return model(**inputs).logits.float()


def merged(model: nn.Module, name: object) -> Model:
    """The base model with any adapter added into its weights."""
    base = base_model(model)
    if base is model:
        return base
    if learns_prompts(model):
        raise InputError(f"{name} has learnt prompts, which cannot be merged into a plain model.")
    before = _probe(model)
    # PEFT warns at length of tied weights, which the check below settles.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*tie_word_embeddings")
        plain = base_model(model.merge_and_unload())  # type: ignore[operator]
    if not torch.allclose(_probe(plain), before, rtol=0, atol=1e-3 * float(before.abs().max())):
        raise InputError(
            f"The adapter in {name} cannot be merged: the model would compute something else. That happens if it "
            "adapts a tied weight, such as the embeddings or lm_head."
        )
    if plain.get_input_embeddings().weight is not plain.get_output_embeddings().weight:
        # PEFT's modules_to_save trains a copy.
        plain.config.tie_word_embeddings = False
    return plain


def cast(model: Model, dtype: torch.dtype) -> None:
    """As ``from_pretrained`` would load it: the layers that the model keeps in float32 stay so."""
    kept = float32_modules(model, dtype)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.is_floating_point():
            if kept.isdisjoint(name.split(".")):
                tensor.data = tensor.data.to(dtype)
            if tensor.isnan().any() or (isinstance(tensor, nn.Parameter) and tensor.isinf().any()):
                raise InputError(f"{name} is not finite in {dtype}. If float16 has overflowed, choose bfloat16.")
    model.config.dtype = dtype
    if dtype == torch.float16 and not _probe(model).isfinite().all():
        raise InputError("The model overflows in float16, so its outputs would be of no use. Choose bfloat16.")
