"""Our search in the place of ``generate``'s loop, over an adapter's layers or else over the model's own forward."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import numpy as np
from torch import Tensor, nn
from transformers import Cache, GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from ..backends import Backend
from ..logs import LogOnce
from ..models import LayeredAdapter, NotApplicable, adapter_for
from ..models.base import Model
from ..models.llama import Llama
from ..types import Inputs, Nested, Options
from ..upstream.patches import with_generation_config
from .causal import CausalDecoder, Prompts
from .cpu_matmul import fast_cpu_matmul
from .decoder import CrossDecoder, Decoder
from .eligibility import check_forward, check_search, checked_adapter
from .encoder import encode, hearing_row_by_row
from .engine import Decoded, Job, decode
from .forward import ForwardDecoder, beams_of, before_first_step
from .memory import LEAST_ROOM, MemoryBudget
from .pace import Pace
from .pacing import Pacing
from .plan import GenerationPlan, config_for_search, plan_from, plan_generation
from .rows import some_rows
from .sampling import sample_keys
from .settings import GenerationSettings
from .stack import Stack

Start = Callable[[Pace, np.ndarray], Decoder]
_KNOWN_STATE = {"attention_mask", "encoder_outputs", "position_ids", "logits_to_keep", "use_cache"}


class Found(NamedTuple):
    sequences: Tensor
    scores: Tensor | None = None
    encoded: Tensor | None = None
    """A text encoder's output for the whole batch."""
    states: list[tuple[Tensor, Tensor]] | None = None
    """From a decoder-only model's pass over prompts and answers: the head's inputs, and their labels."""


class FastDecoding:
    """Raises ``NotApplicable``, when it is made or for a batch, where ``model.generate`` must do the work."""

    def __init__(
        self,
        model: nn.Module,
        settings: GenerationSettings,
        backend: Backend,
        log_once: LogOnce,
        batch_size: int,
        cuda_graphs: bool,
    ) -> None:
        self._model, self._backend, self._log_once, self._batch_size = model, backend, log_once, batch_size
        self._adapter, self._base = (adapter := adapter_for(model)), adapter.model
        self.memory: MemoryBudget | None = None
        self.layered: LayeredAdapter | None = None
        self._plans: dict[object, tuple[GenerationPlan, Tensor]] = {}
        self._why_forward = "the batch has inputs that the adapter does not know"
        self._room = LEAST_ROOM
        self.pacing = Pacing(model, backend, log_once)
        check_search(model)
        config_for_search(settings)
        if backend.fixed_shapes and not self._takes_text(settings):
            raise NotApplicable("on XLA it knows text encoder-decoders alone, and their generation config's options")
        try:
            with backend.autocast():
                self.layered = checked_adapter(model, self.pacing.lazy, self._room)
        except NotApplicable as reason:
            if backend.fixed_shapes:
                raise
            self._why_forward = str(reason)
        if self.layered is not None and self._takes_text(settings):
            self._plan(settings, ())
        if self.layered is not None and cuda_graphs:
            self.pacing.try_graphs()

    def keep_within(self, memory: MemoryBudget) -> MemoryBudget:
        """Fused weights may take half of the budget. Returns what they leave for the rows."""
        if self.layered is not None:
            with self._backend.autocast():
                self._room = Stack(self.layered, max(memory.budget // 2, LEAST_ROOM)).copied
            memory = replace(memory, budget=max(memory.budget - self._room, 0))
        self.memory = memory
        return memory

    def _job(
        self, plan: GenerationPlan, start: Start, prompts: Tensor, padding: Tensor | None, keys: Tensor | None
    ) -> Job:
        """For a step through the adapter's layers."""
        pace, processors = self.pacing.for_plan(plan)
        return Job(plan, partial(start, pace), pace, processors, prompts, padding, keys)

    def products(self) -> AbstractContextManager[None]:
        """A forward that we do not know may need its layers' outputs to be contiguous."""
        return fast_cpu_matmul(self._base, contiguous=self.layered is None)

    def _takes_text(self, settings: GenerationSettings) -> bool:
        known = {*vars(GenerationConfig()), "synced_gpus"}
        plain = all(name in known or value is False for name, value in settings.options.items())
        return plain and self._adapter.is_encoder_decoder and self._base.main_input_name == "input_ids"

    def _plan(self, settings: GenerationSettings, language: object) -> tuple[GenerationPlan, Tensor]:
        if language not in self._plans:
            plan, prompt = plan_generation(self._base, settings, self.pacing.plan_device)
            self.pacing.check(plan)
            self._plans[language] = plan, prompt
        return self._plans[language]

    def generate(
        self, inputs: Inputs, settings: GenerationSettings, language: object, answered: Inputs | None
    ) -> Found:
        """``answered`` is a decoder-only model's batch with its answers and labels, if their states are wanted."""
        is_text = inputs.keys() == {"input_ids", "attention_mask"} and self._takes_text(settings)
        with self._backend.autocast(), self.products():
            if self.layered is not None and is_text:
                return self._from_text(self.layered, inputs, settings, language)
            if self._backend.fixed_shapes:
                raise NotApplicable(f"it takes input_ids and attention_mask, and the batch has {', '.join(inputs)}")
            hears = self.layered is not None and "input_features" in inputs and self._base.device.type == "cpu"
            with hearing_row_by_row(self._base) if hears else nullcontext():
                return self._within_generate(inputs, settings, answered)

    def _keys(self, plan: GenerationPlan, inputs: Inputs, settings: GenerationSettings) -> Tensor | None:
        if not plan.config.do_sample:
            return None
        self._log_once.info(f"A row's samples depend on that row and on seed={settings.seed} alone.", topic="sampling")
        return sample_keys(inputs, settings.config.num_return_sequences or 1, settings.seed)

    def _from_text(
        self, adapter: LayeredAdapter, inputs: Inputs, settings: GenerationSettings, language: object
    ) -> Found:
        """Without ``generate``, which would encode the whole batch at its full width."""
        (plan, prompt), fixed = self._plan(settings, language), self._backend.fixed_shapes
        mask, keys = inputs["attention_mask"], self._keys(plan, inputs, settings)
        encoded = encode(self._base, inputs["input_ids"], mask, self._batch_size, trim=not fixed)
        samples = 1 if keys is None else len(keys) // len(mask)
        prompts = prompt.repeat(len(mask) * samples, 1).to(mask.device)

        stack, beams, max_length = Stack(adapter, self._room), plan.search.beams, plan.search.max_length

        def start(pace: Pace, rows: np.ndarray) -> Decoder:
            source, real, own = (
                some_rows(each, rows // samples) for each in (encoded, mask.bool(), prompts[::samples])
            )
            return CrossDecoder(stack, source, real, own, beams, max_length, pace)

        return Found(*decode(self._job(plan, start, prompts, None, keys), self.memory), encoded)

    def _within_generate(self, inputs: Inputs, settings: GenerationSettings, answered: Inputs | None) -> Found:
        """``generate`` prepares prompts, processors and the encoder's output as ever, and tidies what we return."""
        searches: list[Decoded] = []
        read: list[Prompts] = []

        def loop(
            model: Model,
            input_ids: Tensor,
            logits_processor: LogitsProcessorList,
            stopping_criteria: StoppingCriteriaList,
            generation_config: GenerationConfig,
            **state: Nested,
        ) -> Tensor:
            width, beams = input_ids.shape[1], generation_config.num_beams
            plan = plan_from(width, logits_processor, stopping_criteria, generation_config, settings.scored)
            prompts, keys = input_ids[::beams], self._keys(plan, inputs, settings)
            if keys is not None and len(keys) != len(prompts):
                raise NotApplicable("the model samples for parts of a row")
            mask = state.get("attention_mask" if self._adapter.decoder_only else "decoder_attention_mask")
            padding = None if mask is None or mask.shape != input_ids.shape else mask[::beams].argmax(1)
            if (start := self._start_layered(plan, prompts, state, inputs, answered, read)) is not None:
                job = self._job(plan, start, prompts, padding, keys)
            else:
                job = Job(plan, self._start_forward(plan, input_ids, state), Pace(), None, prompts, padding, keys)
            searches.append(decode(job, self.memory))
            return searches[-1].sequences

        options = {name: value for name, value in settings.options.items() if name != "cache_implementation"}
        with with_generation_config(self._base, config_for_search(settings)):
            sequences = cast(Model, self._model).generate(**inputs, **options, custom_generate=loop)
        if not searches or not isinstance(sequences, Tensor):
            raise NotApplicable(f"{type(self._base).__name__}.generate does not leave the search to us")
        scores = searches[0].scores if len(searches) == 1 and len(searches[0].scores) == len(sequences) else None
        return Found(sequences, scores, None, read[0].scored or None if read else None)

    def _start_forward(self, plan: GenerationPlan, prompts: Tensor, state: Options) -> Callable[[np.ndarray], Decoder]:
        check_forward(self._base, plan.config, prompts, state)
        self._log_once.info(f"The fast decoder steps through the model's own forward: {self._why_forward}.")
        beams = plan.search.beams

        def start(rows: np.ndarray) -> Decoder:
            places = beams_of(rows, beams, prompts.device)
            own = before_first_step(state, places, len(prompts))
            return ForwardDecoder(self._base, plan.config, prompts[places], own, beams)

        return start

    def _start_layered(
        self,
        plan: GenerationPlan,
        prompts: Tensor,
        state: Options,
        inputs: Inputs,
        answered: Inputs | None,
        read: list[Prompts],
    ) -> Start | None:
        adapter, beams, max_length = self.layered, plan.search.beams, plan.search.max_length
        given = {name for name, value in state.items() if value is not None and not isinstance(value, Cache)}
        if adapter is None or not given <= _KNOWN_STATE:
            return None
        if not isinstance(adapter, Llama):
            encoded, mask = state["encoder_outputs"][0][::beams], state.get("attention_mask")
            real = None if mask is None or "attention_mask" in adapter.encoder_ignores else mask[::beams].bool()
            stack = Stack(adapter, self._room)
            return lambda pace, rows: CrossDecoder(
                stack,
                some_rows(encoded, rows),
                None if real is None else real[rows],
                prompts[rows],
                beams,
                max_length,
                pace,
            )
        source = answered or inputs
        if max(max_length, source["input_ids"].shape[1]) > adapter.window:
            self._why_forward = "a row may outgrow the attention's window"
            return None
        lengths, real = inputs["attention_mask"].sum(1), source["attention_mask"].bool()
        stack = Stack(adapter, self._room)
        read.append(Prompts(stack, source["input_ids"], real, lengths, source.get("labels"), self._batch_size))
        samples = len(prompts) // len(lengths)
        return lambda pace, rows: CausalDecoder(read[0], rows // samples, prompts.shape[1], beams, max_length, pace)
