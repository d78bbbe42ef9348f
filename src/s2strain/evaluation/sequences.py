"""What is kept of a batch's generated sequences."""

from dataclasses import replace

import numpy as np

from ..generation.generator import Generator
from ..generation.sequences import generated_lengths, without_spare_columns
from ..types import IGNORED, Inputs, Nested
from .results import Result, to_numpy
from .step import Outcome


def are_ids(array: Nested) -> bool:
    return isinstance(array, np.ndarray) and array.ndim == 2 and array.dtype.kind == "i"


def with_sequences(result: Result, outcome: Outcome, inputs: Inputs, generator: Generator, has_prompts: bool) -> Result:
    """Decodable ids that are no wider than the batch's longest row, with their lengths.

    Args:
        has_prompts: ``prediction_step`` gave a subclass its predictions with the inputs in front.
    """
    settings = generator.settings
    pad = generator.pad_token_id
    generated = outcome.generated

    def decodable(ids: np.ndarray) -> np.ndarray:
        if not are_ids(ids):
            return ids
        # A copy, as a view would keep the spare columns alive.
        return without_spare_columns(np.where(ids == IGNORED, pad, ids), pad, pad in settings.eos_tokens).copy()

    answers = result.predictions if are_ids(result.predictions) else None
    if has_prompts and answers is not None:
        prompts = to_numpy(inputs["input_ids"]).repeat(max(len(answers) // len(inputs["input_ids"]), 1), 0)
        if np.array_equal(answers[:, : prompts.shape[1]], prompts):
            answers = answers[:, prompts.shape[1] :]
        result = replace(result, answers=answers)
    # A subclass that generates by itself has only its result to go by.
    sequences = answers if generated is None else to_numpy(generated.sequences)
    if sequences is not None:
        lengths = generated_lengths(np.where(sequences == IGNORED, pad, sequences), settings, pad)
        limits = settings.limit if generated is None or generated.limits is None else generated.limits
        result = replace(result, lengths=lengths, cut=lengths >= limits)
    answered = generator.adapter.decoder_only and generated is not None and generated.answers_in_inputs
    if answered and are_ids(result.inputs) and np.shape(result.labels) == result.inputs.shape:
        result = replace(result, prompts=np.where((result.labels != IGNORED).cumsum(1) == 0, result.inputs, pad))
    if generated is not None and generated.scores is not None:
        result = replace(result, scores=to_numpy(generated.scores))
    return result.map(decodable)
