"""Generates for rows without labels, and without a trainer."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from ..backends import Backend
from ..batching.collate import TokenCounter
from ..batching.lengths import Lengths
from ..data.audio import Clip
from ..data.formats.sound_features import RECORDINGS, features
from ..data.formats.speech import SpeechFormat
from ..evaluation.loop import BatchRunner
from ..evaluation.results import Result, join
from ..evaluation.schedule import EvalBatch, EvalSharder
from ..evaluation.sequences import with_sequences
from ..evaluation.step import Outcome
from ..generation.generator import Generator
from ..generation.segments import TimedTokens
from ..logs import LogOnce
from ..models import Language
from ..types import Inputs

# In seconds. A header may claim anything.
_LONGEST_CLAIM = 1e6


@dataclass
class UnlabelledRows:
    """Sorts, shares among the ranks, and halves batches that do not fit, as an evaluation does."""

    generator: Generator
    backend: Backend
    log_once: LogOnce

    def __post_init__(self) -> None:
        self._segments: dict[int, list[TimedTokens]] = {}
        self._runner = BatchRunner(
            self._step,
            lambda result, outcome, inputs: with_sequences(result, outcome, inputs, self.generator, False),
            TokenCounter(),
            self.backend,
            self.log_once,
            input_name=None,
            can_split=True,
        )

    def _generate(
        self,
        lengths: Lengths,
        collate: Callable[[np.ndarray], Inputs],
        languages: list[Language] | None,
        after_batch: Callable[[int], object],
    ) -> Result:
        """Every rank passes the same rows, and gets them all in order. ``after_batch`` is told how many it had."""
        generator = self.generator
        backend = self.backend
        own: list[Result] = []
        generator.expect(lengths)
        sharder = EvalSharder(
            backend.rank, backend.world_size, generator.batch_size, generator.rows_in_batch, False, False
        )
        for group in sharder.batches(len(lengths), lengths, languages):
            inputs = collate(group)
            spoken = languages and [languages[row] for row in group.tolist()]
            own += self._runner.run(EvalBatch(inputs, self._runner.counter.count(inputs), group, spoken))
            after_batch(len(group))
        return join([result for share in backend.gather(own) for result in share], generator.pad_token_id)

    def for_tokens(self, rows: list[list[int]], after_batch: Callable[[int], object]) -> Result:
        lengths = Lengths.of(list(map(len, rows)))

        def collate(group: np.ndarray) -> Inputs:
            mask = np.arange(lengths.source[group].max()) < lengths.source[group, None]
            ids = np.full(mask.shape, self.generator.pad_token_id)
            ids[mask] = [token for row in group.tolist() for token in rows[row]]
            return {"input_ids": torch.from_numpy(ids).long(), "attention_mask": torch.from_numpy(mask).long()}

        return self._generate(lengths, collate, None, after_batch)

    def for_clips(
        self, clips: list[Clip], speech: SpeechFormat, after_batch: Callable[[int], object]
    ) -> tuple[Result, dict[int, list[TimedTokens]]]:
        """With the segments of each clip's first sequence, where ``generate`` has given any."""
        # Clips of like length have transcripts that end together.
        lengths = Lengths.of([100 * min(clip.claimed_seconds(), _LONGEST_CLAIM) for clip in clips])
        languages: list[Language] = [tuple(speech.prompt_options(clip).items()) for clip in clips]

        def collate(group: np.ndarray) -> Inputs:
            return features(speech.extractor, [clips[row].located for row in group])

        self._segments = {}
        result = self._generate(lengths, collate, languages, after_batch)
        return result, {row: own for share in self.backend.gather(self._segments) for row, own in share.items()}

    def _step(self, batch: EvalBatch) -> Outcome:
        inputs = {name: value.to(self.backend.device) for name, value in batch.inputs.items() if name != RECORDINGS}
        generated = self.generator.generate(inputs, batch.languages, recordings=batch.inputs.get(RECORDINGS))
        if generated.segments is not None:
            firsts = generated.segments[:: len(generated.segments) // len(batch.rows)]
            self._segments |= {row: own or [] for row, own in zip(batch.rows.tolist(), firsts, strict=True)}
        return Outcome(None, generated.sequences, generated=generated)
