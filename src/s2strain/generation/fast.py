"""Our search in the place of ``generate``'s loop, over an adapter's layers or else over the model's own forward."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from transformers import Cache, GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from ..backends import Backend
from ..errors import checking_input
from ..logs import LogOnce
from ..models import LayeredAdapter, NotApplicable, adapter_for
from ..models.base import Model
from ..models.llama import Llama
from ..types import Inputs, Nested, Options
from ..upstream.patches import with_generation_config
from .causal import CausalDecoder, PromptReader
from .cpu_matmul import fast_cpu_matmul
from .decoder import CrossDecoder, Decoder
from .eligibility import check_forward, check_search, checked_adapter
from .encoder import encode, encoding_audio_by_row
from .engine import Decoded, DecodingJob, decode
from .fixed_processors import FixedProcessors, check_fixed_shapes
from .forward import ForwardDecoder, beams_of, before_first_step
from .memory import LEAST_ROOM, MemoryBudget
from .plan import GenerationPlan, config_for_search, plan_from, plan_generation
from .precision import Precision
from .rows import some_rows
from .runner_choice import choose_step_runner, runner_for_plan
from .sampling import sample_keys
from .segments import TimedTokens, segments_in
from .settings import GenerationSettings
from .stack import DecoderStack
from .step_runner import StepRunner

StartDecoder = Callable[[StepRunner, np.ndarray], Decoder]
_KNOWN_STATE = {"attention_mask", "encoder_outputs", "position_ids", "logits_to_keep", "use_cache"}


class SearchOutput(NamedTuple):
    sequences: Tensor
    scores: Tensor | None = None
    encoded: Tensor | None = None
    """A text encoder's output for the whole batch."""
    states: list[tuple[Tensor, Tensor]] | None = None
    """From a decoder-only model's pass over prompts and answers: the head's inputs, and their labels."""
    segments: list[list[TimedTokens]] | None = None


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
        self._model = model
        self._backend = backend
        self._precision = Precision(model, backend)
        self._log_once = log_once
        self._batch_size = batch_size
        self._adapter = adapter_for(model)
        self._base = self._adapter.model
        self.memory: MemoryBudget | None = None
        self.layered: LayeredAdapter | None = None
        self._plans: dict[object, tuple[GenerationPlan, Tensor]] = {}
        self._why_forward = "the batch has inputs that the native steps do not know"
        self._room = LEAST_ROOM
        # Where upstream's processors keep their tensors.
        self._plan_device = torch.device("cpu") if backend.fixed_shapes else self._base.device
        check_search(model)
        config_for_search(settings)
        if backend.fixed_shapes and not self._takes_text(settings):
            raise NotApplicable("on XLA it knows text encoder-decoders alone, and their generation config's options")
        try:
            with self._precision.of_steps():
                self.layered = checked_adapter(model, backend, self._room)
        except NotApplicable as reason:
            if backend.fixed_shapes:
                raise
            self._why_forward = str(reason)
        if self.layered is not None and self._takes_text(settings):
            self._plan(settings, ())
        self.runner = choose_step_runner(self._adapter, backend, log_once, cuda_graphs and self.layered is not None)

    def keep_within(self, memory: MemoryBudget) -> MemoryBudget:
        """Fused weights may take half of the budget. Returns what they leave for the rows."""
        if self.layered is not None:
            with self._precision.of_steps():
                self._room = DecoderStack(self.layered, max(memory.budget // 2, LEAST_ROOM)).copied
            memory = replace(memory, budget=max(memory.budget - self._room, 0))
        self.memory = memory
        return memory

    def _job(
        self, plan: GenerationPlan, start: StartDecoder, prompts: Tensor, padding: Tensor | None, keys: Tensor | None
    ) -> DecodingJob:
        """For a step through the adapter's layers."""
        self.runner = runner_for_plan(self.runner, plan, self._log_once)
        processors = None
        if self.runner.fixed_shapes:
            vocabulary = self._adapter.head.weight.shape[0]
            processors = FixedProcessors(plan, vocabulary, self._base.device, self._plan_device)
        return DecodingJob(plan, partial(start, self.runner), self.runner, processors, prompts, padding, keys)

    def fast_matmul(self) -> AbstractContextManager[None]:
        """A forward that we do not know may need its layers' outputs to be contiguous."""
        return fast_cpu_matmul(self._base, contiguous=self.layered is None)

    def _takes_text(self, settings: GenerationSettings) -> bool:
        known = {*vars(GenerationConfig()), "synced_gpus"}
        plain = all(name in known or value is False for name, value in settings.options.items())
        return plain and self._adapter.is_encoder_decoder and self._base.main_input_name == "input_ids"

    def _plan(self, settings: GenerationSettings, language: object) -> tuple[GenerationPlan, Tensor]:
        if language not in self._plans:
            plan, prompt = plan_generation(self._base, settings, self._plan_device)
            if self._backend.fixed_shapes:
                if plan.config.do_sample:
                    raise NotApplicable("sampling has no form with fixed shapes")
                check_fixed_shapes(plan)
            self._plans[language] = plan, prompt
        return self._plans[language]

    def generate(
        self, inputs: Inputs, settings: GenerationSettings, language: object, answered: Inputs | None
    ) -> SearchOutput:
        """``answered`` is a decoder-only model's batch with its answers and labels, if their states are wanted."""
        is_text = inputs.keys() == {"input_ids", "attention_mask"} and self._takes_text(settings)
        with self._precision.of_generate(), self.fast_matmul():
            if self.layered is not None and is_text:
                return self._from_text(self.layered, inputs, settings, language)
            if self._backend.fixed_shapes:
                raise NotApplicable(f"it takes input_ids and attention_mask, and the batch has {', '.join(inputs)}")
            if self.layered is not None and "input_features" in inputs and self._base.device.type == "cpu":
                with encoding_audio_by_row(self._base):
                    return self._within_generate(inputs, settings, answered)
            return self._within_generate(inputs, settings, answered)

    def _keys(self, plan: GenerationPlan, inputs: Inputs, settings: GenerationSettings) -> Tensor | None:
        if not plan.config.do_sample:
            return None
        self._log_once.info(f"A row's samples depend on that row and on seed={settings.seed} alone.", topic="sampling")
        return sample_keys(inputs, settings.config.num_return_sequences or 1, settings.seed)

    def _from_text(
        self, adapter: LayeredAdapter, inputs: Inputs, settings: GenerationSettings, language: object
    ) -> SearchOutput:
        """Without ``generate``, which would encode the whole batch at its full width."""
        plan, prompt = self._plan(settings, language)
        mask = inputs["attention_mask"]
        keys = self._keys(plan, inputs, settings)
        encoded = encode(self._base, inputs["input_ids"], mask, self._batch_size, trim=not self._backend.fixed_shapes)
        samples = 1 if keys is None else len(keys) // len(mask)
        prompts = prompt.repeat(len(mask) * samples, 1).to(mask.device)

        def start(stack: DecoderStack, runner: StepRunner, rows: np.ndarray) -> Decoder:
            source = some_rows(encoded, rows // samples)
            real = some_rows(mask.bool(), rows // samples)
            own = some_rows(prompts[::samples], rows // samples)
            return CrossDecoder(stack, source, real, own, plan.search.beams, plan.search.max_length, runner)

        with self._precision.of_steps():
            job = self._job(plan, partial(start, DecoderStack(adapter, self._room)), prompts, None, keys)
            return SearchOutput(*decode(job, self.memory), encoded)

    def _within_generate(self, inputs: Inputs, settings: GenerationSettings, answered: Inputs | None) -> SearchOutput:
        """``generate`` prepares prompts, processors and the encoder's output as ever, and tidies what we return."""
        searches: list[Decoded] = []
        reader: PromptReader | None = None
        checks = ExitStack()

        def loop(
            model: Model,
            input_ids: Tensor,
            logits_processor: LogitsProcessorList,
            stopping_criteria: StoppingCriteriaList,
            generation_config: GenerationConfig,
            **state: Nested,
        ) -> Tensor:
            nonlocal reader
            # generate has checked the options by now, and an error from here on is ours.
            checks.close()
            plan = plan_from(
                input_ids.shape[1], logits_processor, stopping_criteria, generation_config, settings.scored
            )
            beams = plan.search.beams
            prompts = input_ids[::beams]
            keys = self._keys(plan, inputs, settings)
            if keys is not None and len(keys) != len(prompts):
                raise NotApplicable("the model samples for parts of a row")
            mask = state.get("attention_mask" if self._adapter.decoder_only else "decoder_attention_mask")
            padding = None
            if mask is not None and mask.shape == input_ids.shape:
                padding = mask[::beams].argmax(1)

            adapter = self._layers_for(plan, state, answered or inputs)
            with self._precision.of_steps():
                if adapter is None:
                    job = DecodingJob(
                        plan, self._start_forward(plan, input_ids, state), StepRunner(), None, prompts, padding, keys
                    )
                elif isinstance(adapter, Llama):
                    reader = reader or self._prompt_reader(adapter, inputs, answered or inputs)
                    job = self._job(plan, _start_causal(reader, plan, prompts), prompts, padding, keys)
                else:
                    start = _start_cross(DecoderStack(adapter, self._room), plan, prompts, state)
                    job = self._job(plan, start, prompts, padding, keys)
                searches.append(decode(job, self.memory))
            return searches[-1].sequences

        options = {name: value for name, value in settings.options.items() if name != "cache_implementation"}
        with with_generation_config(self._base, config_for_search(settings)), checks:
            checks.enter_context(checking_input())
            sequences = cast(Model, self._model).generate(**inputs, **options, custom_generate=loop)
        segments = segments_in(sequences, settings.config)
        if segments is not None:
            sequences = sequences["sequences"]
        if not searches or not isinstance(sequences, Tensor):
            raise NotApplicable(f"{type(self._base).__name__}.generate does not leave the search to us")
        found = SearchOutput(sequences, segments=segments)
        if len(searches) == 1 and len(searches[0].scores) == len(sequences):
            found = found._replace(scores=searches[0].scores)
        if reader is not None and reader.scored:
            found = found._replace(states=reader.scored)
        return found

    def _start_forward(self, plan: GenerationPlan, prompts: Tensor, state: Options) -> Callable[[np.ndarray], Decoder]:
        check_forward(self._base, plan.config, prompts, state)
        self._log_once.info(f"The fast decoder steps through the model's own forward: {self._why_forward}.")
        beams = plan.search.beams

        def start(rows: np.ndarray) -> Decoder:
            places = beams_of(rows, beams, prompts.device)
            own = before_first_step(state, places, len(prompts))
            return ForwardDecoder(self._base, plan.config, prompts[places], own, beams)

        return start

    def _layers_for(self, plan: GenerationPlan, state: Options, batch: Inputs) -> LayeredAdapter | None:
        """The adapter, if a step through its layers can serve this batch."""
        given = {name for name, value in state.items() if value is not None and not isinstance(value, Cache)}
        if not given <= _KNOWN_STATE:
            return None
        if isinstance(self.layered, Llama):
            longest = max(plan.search.max_length, batch["input_ids"].shape[1])
            if longest > self.layered.window:
                self._why_forward = "a row may outgrow the attention's window"
                return None
        return self.layered

    def _prompt_reader(self, adapter: Llama, prompts: Inputs, batch: Inputs) -> PromptReader:
        """``batch`` is ``prompts``, or the same rows with their answers."""
        lengths = prompts["attention_mask"].sum(1)
        real = batch["attention_mask"].bool()
        stack = DecoderStack(adapter, self._room)
        return PromptReader(stack, batch["input_ids"], real, lengths, batch.get("labels"), self._batch_size)


def _start_causal(reader: PromptReader, plan: GenerationPlan, prompts: Tensor) -> StartDecoder:
    search = plan.search
    samples = len(prompts) // len(reader.lengths)

    def start(runner: StepRunner, rows: np.ndarray) -> Decoder:
        return CausalDecoder(reader, rows // samples, search.prompt_width, search.beams, search.max_length, runner)

    return start


def _start_cross(stack: DecoderStack, plan: GenerationPlan, prompts: Tensor, state: Options) -> StartDecoder:
    beams = plan.search.beams
    encoded = state["encoder_outputs"][0][::beams]
    real = None
    if state.get("attention_mask") is not None and "attention_mask" not in stack.adapter.encoder_ignores:
        real = state["attention_mask"][::beams].bool()

    def start(runner: StepRunner, rows: np.ndarray) -> Decoder:
        mask = None if real is None else real[rows]
        return CrossDecoder(stack, some_rows(encoded, rows), mask, prompts[rows], beams, plan.search.max_length, runner)

    return start
