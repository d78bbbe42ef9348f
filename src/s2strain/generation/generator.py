"""Generates for a batch: with the fast decoder where it applies, and otherwise with ``model.generate``."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..backends import Backend, SingleDevice
from ..batching.collate import count_rows, take_rows
from ..batching.lengths import Lengths
from ..errors import InputError
from ..logs import LogOnce
from ..models import Language, NotApplicable, adapter_for
from ..models.whisper import Whisper
from ..types import IGNORED, Inputs
from ..upstream.patches import without_whispers_false_alarms
from .fast import FastDecoding, SearchOutput
from .languages import rows_by_language
from .memory import Footprint, MemoryBudget
from .plain import PlainDecoding
from .precision import Precision
from .prompts import generation_inputs, holds_answers, left_padded_prompts
from .recordings import LONG_FORM, Recordings, long_batches
from .segments import TimedTokens
from .sequences import join_rows, pad_after_end
from .settings import GenerationSettings
from .step_runner import StepRunner

# The second is what torch raises where a device lacks an operator.
_OBSTACLES = NotApplicable, NotImplementedError


class Generated(NamedTuple):
    sequences: Tensor
    scores: Tensor | None = None
    """With ``output_scores``, one for each sequence; NaN where ``model.generate`` gives none."""
    encoded: Tensor | None = None
    """The encoder's output, if the fast decoder ran on the whole batch."""
    states: list[tuple[Tensor, Tensor]] | None = None
    """A decoder-only model's inputs to its head at the labelled positions, with their labels."""
    limits: np.ndarray | None = None
    """For each sequence, if it had less room than the settings allow, after a long prompt, or more, in windows."""
    answers_in_inputs: bool = True
    """False if a decoder-only model's labels are the answer alone, which gives text to score and no loss."""
    segments: Sequence[list[TimedTokens] | None] | None = None
    """For each sequence, if Whisper was asked for them."""


class Generator:
    """Generates for batches of a model whose weights do not change meanwhile.

    Args:
        settings: Must have a length limit.
        fast: Use the fast decoder where it applies.
        batch_size: How many rows of the longest kind fit in memory.
        lengths: Of all rows to come; they decide how much memory a batch may take.
        labelled: A decoder-only model's rows have labels, for whose logits stock would need room.
    """

    def __init__(
        self,
        model: nn.Module,
        settings: GenerationSettings,
        backend: Backend | None = None,
        log_once: LogOnce | None = None,
        *,
        fast: bool = True,
        cuda_graphs: bool = True,
        batch_size: int = 32,
        pad_token_id: int | None = None,
        lengths: Lengths | None = None,
        labelled: bool = False,
    ) -> None:
        self.adapter = adapter_for(model)
        self.settings = settings
        self.batch_size = batch_size
        backend = backend or SingleDevice(self.adapter.model.device, nullcontext)
        self._backend = backend
        self._log_once = log_once or LogOnce()
        if pad_token_id is None:
            pad_token_id = self.adapter.pad_token_id(None) or 0
        self.pad_token_id = pad_token_id
        self._plain = PlainDecoding(model, backend)
        self.sharded = self._plain.sharded
        self.autocast = Precision(model, backend).of_steps
        self._answers_apart = False
        self._fast: FastDecoding | None = None
        self.memory: MemoryBudget | None = None
        try:
            if fast:
                with torch.no_grad():
                    self._fast = FastDecoding(model, settings, backend, self._log_once, batch_size, cuda_graphs)
                self.expect(lengths, labelled)
            elif backend.fixed_shapes:
                raise NotApplicable("fast_decoding is off")
        except _OBSTACLES as reason:
            self._fall_back(reason)

    @torch.no_grad()
    def expect(self, lengths: Lengths | None, labelled: bool = False) -> None:
        """Sets the memory budget for the rows to come."""
        if self._fast is None or lengths is None:
            return
        memory = self._budget(self._fast, lengths, labelled)
        if memory is not None:
            self.memory = self._fast.keep_within(memory)

    def fast_matmul(self) -> AbstractContextManager[None]:
        """For a pass over the batch beside generating, such as the loss's."""
        return nullcontext() if self._fast is None else self._fast.fast_matmul()

    def _budget(self, fast: FastDecoding, lengths: Lengths, labelled: bool) -> MemoryBudget | None:
        """``None`` where the rows' lengths do not tell what they cost, as with sound and images."""
        base = self.adapter.model
        parts = {base.main_input_name, *base.config.sub_configs}
        has_media = "input_ids" not in parts or parts & {"vision_config", "audio_config"}
        if self._backend.fixed_shapes or has_media or not lengths.source.all():
            return None
        item_size = base.dtype.itemsize
        with self.autocast():
            if torch.is_autocast_enabled(self._backend.device.type):
                item_size = 2
        if fast.layered is None:
            footprint = Footprint.guessed(self.adapter, self.settings.beams, item_size)
        else:
            footprint = Footprint.of(fast.layered, self.settings.beams, item_size)
        if footprint is None:
            return None
        labels = lengths.source if labelled and self.adapter.decoder_only else lengths.target
        longest = (int(side.max()) for side in (lengths.source, self._expected(lengths), labels))
        budget = footprint.budget(self.batch_size, self.settings.samples, *longest)
        return MemoryBudget(footprint, budget, self.batch_size * self.settings.samples)

    def _expected(self, lengths: Lengths) -> np.ndarray:
        expected = np.where(lengths.target > 0, lengths.target, lengths.source)
        config = self.settings.config
        return expected.clip(config.min_new_tokens or config.min_length or 0, self.settings.limit)

    def rows_in_batch(self, lengths: Lengths) -> int:
        """How many of these rows, sorted from long to short, to take as the next batch."""
        if self.memory is None:
            return self.batch_size
        runner = StepRunner() if self._fast is None else self._fast.runner
        budget = self.memory.budget // self.settings.samples
        rows = self.memory.footprint.rows_in_batch(lengths, lambda some: runner.held(self._expected(some)), budget)
        # Only the last batch may have a size that the runner would round up.
        if rows < len(lengths):
            while rows and runner.rows_for(rows, self.settings.beams) != rows:
                rows -= 1
        return max(rows, self.batch_size)

    def _fall_back(self, reason: object) -> None:
        self._fast = None
        where = " on the host, from a copy of the weights" if self._backend.fixed_shapes else ""
        cause = str(reason).partition("\n")[0].rstrip(".")
        self._log_once.info(f"The fast decoder falls back to model.generate{where}: {cause}.")

    @torch.no_grad()
    def generate(
        self,
        inputs: Inputs,
        languages: list[Language] | None = None,
        for_loss: bool = False,
        recordings: Recordings | None = None,
    ) -> Generated:
        """With ``for_loss``, a decoder-only model's one pass over its prompts covers their answers too."""
        if recordings is not None:
            return self._with_recordings(inputs, languages or [()] * len(recordings), recordings)
        groups = rows_by_language(languages or [()])
        if len(groups) == 1:
            return self._generate(inputs, next(iter(groups)), for_loss)
        if self.sharded:
            raise InputError("With sharded weights, a batch must hold one target language: let the trainer batch them.")
        size = count_rows(inputs)
        return self._in_parts(
            [(rows, self._generate(take_rows(inputs, rows.tolist(), size), key, False)) for key, rows in groups.items()]
        )

    def _with_recordings(self, inputs: Inputs, languages: list[Language], recordings: Recordings) -> Generated:
        if self.sharded:
            raise InputError(
                "Ranks with sharded weights must make the same calls, which long recordings do not allow. Cut them "
                "with the columns start and end, or score them afterwards with `s2strain predict`."
            )
        parts = []
        short = [row for row, recording in enumerate(recordings) if recording is None]
        if short:
            clips = self.generate(take_rows(inputs, short, len(recordings)), [languages[row] for row in short])
            parts.append((np.array(short), clips))
        # Samples would depend on which other recordings have ended.
        size = 1 if self.settings.config.do_sample else self.batch_size
        for rows, features, language in long_batches(recordings, languages, size, inputs["input_features"].device):
            parts.append((rows, self._generate(features, (*language, *LONG_FORM.items()), False)))
            # Or they would be held while the next ones are made.
            del features
        return self._in_parts(parts)

    def _in_parts(self, parts: list[tuple[np.ndarray, Generated]]) -> Generated:
        """Put together, in the batch's order, what was generated for some of its rows at a time."""
        if len(parts) == 1 and (np.diff(parts[0][0]) > 0).all():
            return parts[0][1]
        each = len(parts[0][1].sequences) // len(parts[0][0])
        rows = np.argsort(np.concatenate([rows for rows, _ in parts]))
        order = (rows[:, None] * each + np.arange(each)).ravel()
        scores = [part.scores for _, part in parts if part.scores is not None]
        sequences = join_rows([part.sequences for _, part in parts], self.pad_token_id)
        whole = Generated(sequences[order.tolist()], answers_in_inputs=all(part.answers_in_inputs for _, part in parts))
        if scores:
            whole = whole._replace(scores=torch.cat(scores)[order.tolist()])
        if any(part.limits is not None for _, part in parts):
            whole = whole._replace(limits=np.concatenate([self._limits_of(part) for _, part in parts])[order])
        if any(part.segments is not None for _, part in parts):
            segments = [own for _, part in parts for own in part.segments or [None] * len(part.sequences)]
            whole = whole._replace(segments=[segments[place] for place in order.tolist()])
        return whole

    def _limits_of(self, generated: Generated) -> np.ndarray:
        return np.full(len(generated.sequences), self.settings.limit) if generated.limits is None else generated.limits

    def _generate(self, inputs: Inputs, language: Language, for_loss: bool) -> Generated:
        settings = self.settings
        if language:
            settings = settings.with_options(dict(language))
        if self.adapter.decoder_only:
            return self._continue_prompts(inputs, settings, for_loss)
        with without_whispers_false_alarms() if isinstance(self.adapter, Whisper) else nullcontext():
            return self._search(self.adapter.in_own_precision(generation_inputs(inputs)), settings, language, None)

    def _search(
        self, inputs: Inputs, settings: GenerationSettings, language: Language, answered: Inputs | None
    ) -> Generated:
        size = count_rows(inputs)
        prompt = inputs["input_ids"].shape[1] if self.adapter.decoder_only else 0
        try:
            if self._fast is not None:
                return self._tidied(self._fast.generate(inputs, settings, language, answered), settings, prompt)
        except _OBSTACLES as reason:
            self._fall_back(reason)
        # Only a batch that was enlarged for the fast decoder is cut.
        if self.memory is None or size <= self.batch_size:
            return self._tidied(self._plain.generate(inputs, settings), settings, prompt)
        parts = np.split(np.arange(size), range(self.batch_size, size, self.batch_size))
        return self._in_parts(
            [(rows, self._search(take_rows(inputs, rows.tolist(), size), settings, language, None)) for rows in parts]
        )

    def _tidied(self, found: SearchOutput, settings: GenerationSettings, prompt: int) -> Generated:
        sequences = pad_after_end(found.sequences[:, prompt:].long(), settings, self.pad_token_id)
        generated = Generated(sequences, None, found.encoded, found.states)
        if found.segments is not None:
            # The limit is for each window, and the longest segment shows whether one has run into it.
            sizes = ([len(segment.tokens) for segment in row] or [0] for row in found.segments)
            limits = np.array([sum(own) - max(own) + (settings.limit or 0) for own in sizes])
            generated = generated._replace(segments=found.segments, limits=limits)
        if not settings.scored:
            return generated
        scores = torch.full((len(sequences),), torch.nan) if found.scores is None else found.scores
        return generated._replace(scores=scores.float().cpu())

    def _continue_prompts(self, inputs: Inputs, settings: GenerationSettings, for_loss: bool) -> Generated:
        # Once seen, the layout also settles a batch whose answers are copies of their prompts.
        if not self._answers_apart and "labels" in inputs:
            self._answers_apart = not holds_answers(inputs, self.pad_token_id)
        answered = "labels" in inputs and not self._answers_apart
        prompts = left_padded_prompts(inputs, self.pad_token_id, answered)
        limits = self._limits_after(prompts, settings)
        size = count_rows(prompts)
        if settings.config.pad_token_id is None:
            settings = settings.with_options({"pad_token_id": self.pad_token_id})
        # The pass leaves the padding out, and numbers the positions itself.
        shares = for_loss and answered and inputs.keys() == {"input_ids", "attention_mask", "labels"}
        shares = shares and not ((inputs["labels"] != IGNORED) & (inputs["attention_mask"] == 0)).any()
        parts = []
        for limit in np.unique(limits).tolist():
            rows = np.flatnonzero(limits == limit)
            part = left_padded_prompts(take_rows(prompts, rows.tolist(), size), self.pad_token_id, with_answers=False)
            whole = inputs if shares and len(rows) == size else None
            generated = self._search(part, settings.with_options({"max_new_tokens": limit}), (), whole)
            own_limits = np.full(len(generated.sequences), limit)
            parts.append((rows, generated._replace(limits=own_limits, answers_in_inputs=answered)))
        return self._in_parts(parts)

    def _limits_after(self, prompts: Inputs, settings: GenerationSettings) -> np.ndarray:
        """Each row's own, so that a long prompt does not cut its neighbours' answers short."""
        lengths = prompts["attention_mask"].sum(1).cpu().numpy()
        room = self.adapter.position_limit or sys.maxsize
        if lengths.max() >= room:
            raise InputError(
                f"A prompt of {lengths.max()} tokens leaves no room in the model's {room} positions: truncate it."
            )
        limits = np.minimum(room - lengths, settings.limit or room)
        # Ranks with sharded weights must make the same calls, and patches of images cannot be told apart by row.
        has_patches = any(len(value) != len(lengths) for value in prompts.values() if isinstance(value, Tensor))
        if self.sharded or has_patches:
            return np.full_like(limits, limits.min())
        return limits
