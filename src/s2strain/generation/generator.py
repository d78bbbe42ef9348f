"""Generates for a batch: with the fast decoder where it applies, and otherwise with ``model.generate``."""

import copy
import sys
from collections.abc import Mapping
from contextlib import nullcontext
from functools import cached_property
from itertools import chain
from typing import NamedTuple, cast

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from transformers.integrations import is_deepspeed_zero3_enabled

from ..backends import Backend, SingleDevice
from ..batching.collate import count_rows, take_rows
from ..batching.lengths import Lengths
from ..logs import LogOnce
from ..models import Language, LayeredAdapter, NotApplicable, adapter_for
from ..models.base import Model
from ..models.wrappers import base_model, is_sharded
from ..types import Inputs, Nested
from ..upstream.patches import with_generation_config
from .cpu_matmul import fast_cpu_matmul
from .eligibility import checked_adapter
from .encoder import encode
from .engine import MemoryBudget, decode, decode_fixed
from .fixed_processors import check_fixed_shapes
from .languages import rows_by_language
from .memory import Footprint
from .plan import GenerationPlan, plan_generation
from .prompts import generation_inputs, holds_answers, left_padded_prompts
from .sequences import join_rows, pad_after_end
from .settings import GenerationSettings
from .sharded import with_root_gathered


class Generated(NamedTuple):
    sequences: Tensor
    encoded: Tensor | None = None
    """The encoder's output, if the fast decoder ran on the whole batch."""
    limits: np.ndarray | None = None
    """For each sequence, if a long prompt has left it less room than the settings allow."""
    answers_in_inputs: bool = True
    """False if a decoder-only model's labels are the answer alone, which gives text to score and no loss."""


class Generator:
    """Generates for batches of a model whose weights do not change meanwhile.

    Args:
        settings: Must have a length limit.
        fast: Use the fast decoder where it applies.
        batch_size: How many rows of the longest kind fit in memory.
        lengths: Of all rows to come; they decide how much memory a batch may take.
    """

    def __init__(
        self,
        model: nn.Module,
        settings: GenerationSettings,
        backend: Backend | None = None,
        log_once: LogOnce | None = None,
        *,
        fast: bool = True,
        batch_size: int = 32,
        pad_token_id: int | None = None,
        lengths: Lengths | None = None,
    ) -> None:
        self._model, self.adapter, self.settings = model, adapter_for(model), settings
        self._base = self.adapter.model
        self._backend = backend = backend or SingleDevice(self._base.device, nullcontext)
        self._log_once, self.batch_size = log_once or LogOnce(), batch_size
        self.pad_token_id = (self.adapter.pad_token_id(None) or 0) if pad_token_id is None else pad_token_id
        self.sharded = is_sharded(model)
        self._answers_apart = False
        self._plans: dict[Language, GenerationPlan] = {}
        self._layered: LayeredAdapter | None = None
        self.memory: MemoryBudget | None = None
        try:
            if fast:
                self._prepare(lengths)
            elif backend.fixed_shapes:
                raise NotApplicable("fast_decoding is off")
        except NotApplicable as reason:
            self._layered = None
            self._fall_back(reason)

    @torch.no_grad()
    def _prepare(self, lengths: Lengths | None) -> None:
        backend = self._backend
        with backend.autocast():
            self._layered = checked_adapter(self._model, backend.fixed_shapes, backend.flush)
            low_precision = torch.is_autocast_enabled(backend.device.type)
        beams = self._plan(()).search.beams
        if lengths is not None and not backend.fixed_shapes:
            footprint = Footprint.of(self._layered, beams, 2 if low_precision else self._base.dtype.itemsize)
            longest = (int(side.max()) for side in (lengths.source, self._expected(lengths), lengths.target))
            self.memory = MemoryBudget(footprint, footprint.budget(self.batch_size, *longest), self.batch_size)

    def _expected(self, lengths: Lengths) -> np.ndarray:
        expected = np.where(lengths.target > 0, lengths.target, lengths.source)
        config = self.settings.config
        return expected.clip(config.min_new_tokens or config.min_length or 0, self.settings.limit)

    def rows_in_batch(self, lengths: Lengths) -> int:
        """How many of these rows, sorted from long to short, to take as the next batch."""
        if (memory := self.memory) is None:
            return self.batch_size
        return max(memory.footprint.rows_in_batch(lengths, self._expected, memory.budget), memory.rows)

    def _plan(self, language: Language) -> GenerationPlan:
        if language not in self._plans:
            settings = self.settings.with_options(dict(language))
            device = torch.device("cpu") if self._backend.fixed_shapes else self._base.device
            plan = plan_generation(self._base, settings, device)
            if self._backend.fixed_shapes:
                check_fixed_shapes(plan)
            self._plans[language] = plan
        return self._plans[language]

    def _fall_back(self, reason: object) -> None:
        where = " on the host, from a copy of the weights" if self._backend.fixed_shapes else ""
        self._log_once.info(f"The fast decoder falls back to model.generate{where}: {reason}.")

    @torch.no_grad()
    def generate(self, inputs: Inputs, languages: list[Language] | None = None) -> Generated:
        groups = rows_by_language(languages or [()])
        if len(groups) == 1:
            return self._generate(inputs, next(iter(groups)))
        if self.sharded:
            raise ValueError("With sharded weights, a batch must hold one target language: let the trainer batch them.")
        size = count_rows(inputs)
        return self._in_parts(
            [(rows, self._generate(take_rows(inputs, rows.tolist(), size), key)) for key, rows in groups.items()]
        )

    def _in_parts(self, parts: list[tuple[np.ndarray, Generated]]) -> Generated:
        """Put together, in the batch's order, what was generated for some of its rows at a time."""
        each = len(parts[0][1].sequences) // len(parts[0][0])
        rows = np.argsort(np.concatenate([rows for rows, _ in parts]))
        order = (rows[:, None] * each + np.arange(each)).ravel()
        sequences = join_rows([part.sequences for _, part in parts], self.pad_token_id)[order.tolist()]
        limits = [part.limits for _, part in parts if part.limits is not None]
        answered = all(part.answers_in_inputs for _, part in parts)
        return Generated(sequences, None, np.concatenate(limits)[order] if limits else None, answered)

    def _generate(self, inputs: Inputs, language: Language) -> Generated:
        if self._layered is not None:
            given = generation_inputs(inputs)
            if given.keys() == {"input_ids", "attention_mask"}:
                with self._backend.autocast():
                    return self._decode(
                        self._layered, self._plan(language), given["input_ids"], given["attention_mask"]
                    )
            self._fall_back(f"it takes input_ids and attention_mask, and the batch has {', '.join(given)}")
        settings, size = self.settings.with_options(dict(language)), count_rows(inputs)
        if self.adapter.decoder_only:
            return self._continue_prompts(inputs, settings)
        inputs = self.adapter.in_own_precision(generation_inputs(inputs))
        # Only a batch that was enlarged for the fast decoder is cut.
        step = self.batch_size if self.memory else size
        parts = [take_rows(inputs, slice(start, start + step), size) for start in range(0, size, step)]
        parts = parts if len(parts) > 1 else [dict(inputs)]
        return Generated(join_rows([self._call_generate(part, settings) for part in parts], self.pad_token_id))

    def _decode(self, adapter: LayeredAdapter, plan: GenerationPlan, ids: Tensor, mask: Tensor) -> Generated:
        fixed = self._backend.fixed_shapes
        with fast_cpu_matmul(self._base.get_encoder()):
            encoded = encode(self._base, ids, mask, self.batch_size, trim=not fixed)
        if fixed:
            sequences = decode_fixed(adapter, plan, encoded, mask.bool(), self._backend.flush)
        else:
            sequences = decode(adapter, plan, encoded, mask.bool(), self.memory)
        return Generated(pad_after_end(sequences.flatten(0, 1), self.settings, self.pad_token_id), encoded)

    @cached_property
    def _host_model(self) -> nn.Module:
        """``generate`` would compile a new graph for every token on the device."""
        self._backend.flush()
        copies: dict[int, Tensor] = {}
        for tensor in chain(self._model.parameters(), self._model.buffers()):
            on_host = tensor.detach().cpu()
            copies[id(tensor)] = nn.Parameter(on_host, False) if isinstance(tensor, nn.Parameter) else on_host
        return copy.deepcopy(self._model, copies)

    def _continue_prompts(self, inputs: Inputs, settings: GenerationSettings) -> Generated:
        # Once seen, the layout also settles a batch whose answers are copies of their prompts.
        self._answers_apart = self._answers_apart or (
            "labels" in inputs and not holds_answers(inputs, self.pad_token_id)
        )
        answered = "labels" in inputs and not self._answers_apart
        prompts = left_padded_prompts(inputs, self.pad_token_id, answered)
        limits, size = self._limits_after(prompts, settings), count_rows(prompts)
        if settings.config.pad_token_id is None:
            settings = settings.with_options({"pad_token_id": self.pad_token_id})
        parts = []
        for limit in np.unique(limits).tolist():
            rows = np.flatnonzero(limits == limit)
            part = left_padded_prompts(take_rows(prompts, rows.tolist(), size), self.pad_token_id, with_answers=False)
            own = settings.with_options({"max_new_tokens": limit})
            sequences = self._call_generate(part, own, part["input_ids"].shape[1])
            parts.append((rows, Generated(sequences, None, np.full(len(sequences), limit), answered)))
        return self._in_parts(parts)

    def _limits_after(self, prompts: Inputs, settings: GenerationSettings) -> np.ndarray:
        """Each row's own, so that a long prompt does not cut its neighbours' answers short."""
        lengths, room = prompts["attention_mask"].sum(1).cpu().numpy(), self.adapter.position_limit or sys.maxsize
        if lengths.max() >= room:
            raise ValueError(
                f"A prompt of {lengths.max()} tokens leaves no room in the model's {room} positions: truncate it."
            )
        limits = np.minimum(room - lengths, settings.limit or room)
        # Ranks with sharded weights must make the same calls, and patches of images cannot be told apart by row.
        whole = self.sharded or any(
            len(value) != len(lengths) for value in prompts.values() if isinstance(value, Tensor)
        )
        return np.full_like(limits, limits.min()) if whole else limits

    def _call_generate(self, inputs: Inputs, settings: GenerationSettings, prompt: int = 0) -> Tensor:
        model = self._model
        if self._backend.fixed_shapes:
            model, inputs = self._host_model, send_to_device(inputs, "cpu")
        options = dict(settings.options)
        # Only ranks with sharded weights run in step. Under ZeRO-3 `generate` would wait for the others in any model.
        if self.sharded or "synced_gpus" in options or is_deepspeed_zero3_enabled():
            options["synced_gpus"] = self.sharded

        def generate() -> Nested:
            return cast(Model, model).generate(**inputs, **options)

        with with_generation_config(base_model(model), copy.deepcopy(settings.config)), self._backend.autocast():
            output = with_root_gathered(model, generate) if self.sharded else generate()
        sequences = output["sequences"] if isinstance(output, Mapping) else output
        return pad_after_end(sequences[:, prompt:], settings, self.pad_token_id)
