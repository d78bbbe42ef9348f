"""``model.generate`` with upstream's own loop, for what the fast decoder cannot do."""

import copy
from collections.abc import Mapping
from functools import cached_property
from itertools import chain
from typing import cast

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from transformers.integrations import is_deepspeed_zero3_enabled

from ..backends import Backend
from ..errors import checking_input
from ..models.base import Model
from ..models.wrappers import base_model, is_overridden, is_sharded
from ..types import Inputs, Nested
from ..upstream.patches import with_generation_config
from .fast import SearchOutput
from .precision import Precision
from .segments import segments_in
from .settings import GenerationSettings
from .sharded import with_root_gathered


class PlainDecoding:
    def __init__(self, model: nn.Module, backend: Backend) -> None:
        self._model = model
        self._backend = backend
        self.sharded = is_sharded(model)

    @cached_property
    def _host_model(self) -> nn.Module:
        """``generate`` would compile a new graph for every token on the device."""
        self._backend.flush()
        copies: dict[int, Tensor] = {}
        for tensor in chain(self._model.parameters(), self._model.buffers()):
            on_host = tensor.detach().cpu()
            if isinstance(tensor, nn.Parameter):
                on_host = nn.Parameter(on_host, requires_grad=False)
            copies[id(tensor)] = on_host
        return copy.deepcopy(self._model, copies)

    def generate(self, inputs: Inputs, settings: GenerationSettings) -> SearchOutput:
        model = self._model
        config = copy.deepcopy(settings.config)
        options = dict(settings.options)
        if self._backend.fixed_shapes:
            model = self._host_model
            inputs = send_to_device(inputs, "cpu")
        # Only ranks with sharded weights run in step. Under ZeRO-3 `generate` would wait for the others in any model.
        if self.sharded or "synced_gpus" in options or is_deepspeed_zero3_enabled():
            options["synced_gpus"] = self.sharded
        # Asked for more than tokens, Whisper returns them in another layout, and a subclass may expect only those.
        if settings.scored and not settings.hidden_prompt_tokens and not is_overridden(base_model(model), "generate"):
            config.return_dict_in_generate = True
            if settings.beams > 1:
                config.output_scores = True
            else:
                config.output_logits = True

        @checking_input()
        def generate() -> Nested:
            return cast(Model, model).generate(**inputs, **options)

        with with_generation_config(base_model(model), config), Precision(model, self._backend).of_generate():
            output = with_root_gathered(model, generate) if self.sharded else generate()
        if not isinstance(output, Mapping):
            return SearchOutput(output)
        if settings.scored and output.get("logits"):
            return SearchOutput(output["sequences"], _scores(output["sequences"], output["logits"], settings))
        return SearchOutput(output["sequences"], output.get("sequences_scores"), segments=segments_in(output, config))


def _scores(sequences: Tensor, logits: tuple[Tensor, ...], settings: GenerationSettings) -> Tensor:
    """As ``GreedySearch`` scores its sequences."""
    tokens = sequences[:, -len(logits) :]
    gains = torch.cat([step.log_softmax(-1).gather(1, tokens[:, [at]]) for at, step in enumerate(logits)], 1)
    ends = torch.isin(tokens, tokens.new_tensor(settings.eos_tokens)).long()
    counted = ends.cumsum(1) - ends == 0
    penalty = 1.0 if settings.config.length_penalty is None else settings.config.length_penalty
    return gains.where(counted, 0).sum(1) / counted.sum(1).float() ** penalty
