"""What ``generate`` is given for a batch: never the answer."""

import torch
from torch import Tensor

from ..errors import InputError
from ..types import IGNORED, Inputs


def generation_inputs(inputs: Inputs) -> Inputs:
    """An encoder-decoder's inputs. ``decoder_input_ids`` that were not made from the labels are a prompt, and stay."""
    labels = inputs.get("labels")
    decoder_ids = inputs.get("decoder_input_ids")
    dropped = {"labels"}
    if labels is not None and (decoder_ids is None or decoder_ids.shape == labels.shape):
        dropped |= {"decoder_input_ids", "decoder_attention_mask"}
    return {name: value for name, value in inputs.items() if name not in dropped}


def _real_positions(inputs: Inputs, pad_token_id: int) -> Tensor:
    if "attention_mask" in inputs:
        return inputs["attention_mask"].bool()
    return inputs["input_ids"] != pad_token_id


def holds_answers(inputs: Inputs, pad_token_id: int) -> bool:
    """Whether a decoder-only model's ``input_ids`` hold the answers too, under the labels, or only the prompts."""
    ids = inputs["input_ids"]
    labels = inputs.get("labels")
    if labels is None or labels.shape != ids.shape:
        return False
    real = _real_positions(inputs, pad_token_id)
    labelled = real & (labels != IGNORED)
    same = (labels == ids)[labelled]
    # Inputs may have been noised. Labels that are the answer alone have no prompt's worth of -100 in every row.
    masks_prompts = (real & (labelled.cumsum(1) == 0)).any(1).all()
    return bool(same.all() or (masks_prompts and same.float().mean() > 0.5))


def first_answers(labels: Tensor, eos_tokens: tuple[int, ...]) -> Tensor:
    """A dialogue's labels without the turns after the one that is generated, which ends with an end token."""
    ended = torch.isin(labels, labels.new_tensor(eos_tokens)).cumsum(1) > 0
    return labels.masked_fill((ended & (labels == IGNORED)).cumsum(1) > 0, IGNORED)


def left_padded_prompts(inputs: Inputs, pad_token_id: int, with_answers: bool) -> Inputs:
    """A decoder-only model's inputs up to each row's answer, aligned at the right."""
    prompt = _real_positions(inputs, pad_token_id)
    if with_answers:
        prompt = prompt & ((inputs["labels"] != IGNORED).cumsum(1) == 0)
    sizes = prompt.sum(1).tolist()
    if min(sizes) == 0:
        raise InputError(
            "A row has no prompt to generate from. For a decoder-only model, set the labels to -100 over the prompt, "
            "or turn predict_with_generate off."
        )
    places = prompt.to(torch.uint8).argsort(dim=1, stable=True)[:, -max(sizes) :]
    mask = prompt.gather(1, places)
    # generate counts positions from the mask.
    prompts = {name: value for name, value in inputs.items() if name not in ("labels", "position_ids")}
    for name, value in prompts.items():
        if getattr(value, "shape", None) == prompt.shape:
            prompts[name] = value.gather(1, places)
    prompts["input_ids"] = prompts["input_ids"].masked_fill(~mask, pad_token_id)
    prompts["attention_mask"] = mask.long()
    return prompts
