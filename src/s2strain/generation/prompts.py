"""What ``generate`` is given for a batch: never the answer."""

import torch

from ..types import IGNORED, Inputs


def generation_inputs(inputs: Inputs) -> Inputs:
    """An encoder-decoder's inputs. ``decoder_input_ids`` that were not made from the labels are a prompt, and stay."""
    labels, decoder_ids = inputs.get("labels"), inputs.get("decoder_input_ids")
    dropped = {"labels"}
    if labels is not None and (decoder_ids is None or decoder_ids.shape == labels.shape):
        dropped |= {"decoder_input_ids", "decoder_attention_mask"}
    return {name: value for name, value in inputs.items() if name not in dropped}


def left_padded_prompts(inputs: Inputs, pad_token_id: int) -> Inputs:
    """A decoder-only model's inputs up to each row's first label, aligned at the right."""
    ids, labels = inputs["input_ids"], inputs.get("labels")
    prompt = inputs["attention_mask"].bool() if "attention_mask" in inputs else ids != pad_token_id
    if labels is not None and labels.shape == ids.shape:
        prompt = prompt & ((labels != IGNORED).cumsum(1) == 0)
    sizes = prompt.sum(1).tolist()
    if min(sizes) == 0:
        raise ValueError(
            "A row has no prompt to generate from. For a decoder-only model, set the labels to -100 over the prompt, "
            "or turn predict_with_generate off."
        )
    places = prompt.to(torch.uint8).argsort(dim=1, stable=True)[:, -max(sizes) :]
    mask = prompt.gather(1, places)
    # generate counts positions from the mask.
    rest = {name: value for name, value in inputs.items() if name not in ("labels", "position_ids")}
    moved = {
        name: value.gather(1, places) for name, value in rest.items() if getattr(value, "shape", None) == ids.shape
    }
    return {
        **rest,
        **moved,
        "input_ids": moved["input_ids"].masked_fill(~mask, pad_token_id),
        "attention_mask": mask.long(),
    }
