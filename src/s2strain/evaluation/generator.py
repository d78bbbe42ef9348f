"""Generates for a batch: with the fast decoder where it applies, and otherwise with ``model.generate``."""

import copy
from collections.abc import Mapping
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from transformers.trainer_pt_utils import find_batch_size

from .._compat import shadow
from ..backends import Backend
from ..batching.collate import take_rows
from ..batching.lengths import Lengths
from ..decoding.eligibility import checked_family
from ..decoding.engine import Allowance, decode, decode_fixed
from ..decoding.families import Family
from ..decoding.fixed_processors import check_fixed_shapes
from ..decoding.memory import Footprint
from ..decoding.products import quick_products
from ..decoding.recipe import NotApplicable, Recipe, read_recipe
from ..introspection import base_model, in_precision_of, is_decoder_only, is_sharded, position_limit
from ..logs import Notices
from .encoder import encode
from .languages import Language, rows_by_language
from .prompts import generation_inputs, left_padded_prompts
from .sequences import join_rows, pad_after_end
from .settings import Settings
from .sharded import whole_parameters


class Generated(NamedTuple):
    sequences: Tensor
    encoded: Tensor | None = None
    """The encoder's output, if the fast decoder ran on the whole batch."""


class Generator:
    """Lives for one evaluation, during which the weights do not change.

    Args:
        lengths: Of the whole evaluation set; they decide how much memory a batch may take.
    """

    def __init__(
        self,
        model: Any,
        settings: Settings,
        backend: Backend,
        notices: Notices,
        *,
        fast: bool,
        batch_size: int,
        pad_token_id: int,
        lengths: Lengths | None,
    ) -> None:
        self._model, self._base, self.settings = model, base_model(model), settings
        self._backend, self._notices = backend, notices
        self.batch_size, self.pad_token_id = batch_size, pad_token_id
        self.sharded = is_sharded(model)
        self._recipes: dict[Language, Recipe] = {}
        self._family: Family | None = None
        self.allowance: Allowance | None = None
        try:
            if fast:
                self._prepare(lengths)
            elif backend.fixed_shapes:
                raise NotApplicable("fast_decoding is off")
        except NotApplicable as reason:
            self._family = None
            self._step_aside(reason)

    @torch.no_grad()
    def _prepare(self, lengths: Lengths | None) -> None:
        backend = self._backend
        with backend.autocast():
            self._family = checked_family(self._model, backend.fixed_shapes, backend.flush)
            low_precision = torch.is_autocast_enabled(backend.device.type)
        beams = self._recipe(()).rules.beams
        if lengths is not None and not backend.fixed_shapes:
            footprint = Footprint.of(self._family, beams, 2 if low_precision else self._base.dtype.itemsize)
            longest = (int(side.max()) for side in (lengths.source, self._expected(lengths), lengths.target))
            self.allowance = Allowance(footprint, footprint.budget(self.batch_size, *longest), self.batch_size)

    def _expected(self, lengths: Lengths) -> np.ndarray:
        expected = np.where(lengths.target > 0, lengths.target, lengths.source)
        config = self.settings.config
        return expected.clip(config.min_new_tokens or config.min_length or 0, self.settings.limit)

    def rows_in_batch(self, lengths: Lengths) -> int:
        """How many of these rows, sorted from long to short, to take as the next batch."""
        if (allowance := self.allowance) is None:
            return self.batch_size
        return max(allowance.footprint.rows_in_batch(lengths, self._expected, allowance.budget), allowance.rows)

    def _recipe(self, language: Language) -> Recipe:
        if language not in self._recipes:
            settings = self.settings.with_options(dict(language))
            device = torch.device("cpu") if self._backend.fixed_shapes else self._base.device
            with shadow(self._base, generation_config=settings.config):
                recipe = read_recipe(self._base, settings.options, device)
            if self._backend.fixed_shapes:
                check_fixed_shapes(recipe)
            self._recipes[language] = recipe
        return self._recipes[language]

    def _step_aside(self, reason: object) -> None:
        where = " on the host, from a copy of the weights" if self._backend.fixed_shapes else ""
        self._notices.info(f"The fast decoder steps aside for model.generate{where}: {reason}.")

    @torch.no_grad()
    def generate(self, inputs: Mapping[str, Any], languages: list[Language] | None) -> Generated:
        groups = rows_by_language(languages or [()])
        if len(groups) == 1:
            return self._generate(inputs, next(iter(groups)))
        if self.sharded:
            raise ValueError("With sharded weights, a batch must hold one target language: let the trainer batch them.")
        size = find_batch_size(inputs)
        parts = [self._generate(take_rows(inputs, rows.tolist(), size), key).sequences for key, rows in groups.items()]
        each = len(parts[0]) // len(next(iter(groups.values())))
        joined = join_rows(parts, self.pad_token_id)
        order = np.argsort(np.concatenate(list(groups.values()))).tolist()
        return Generated(joined.view(-1, each, joined.shape[1])[order].flatten(0, 1))

    def _generate(self, inputs: Mapping[str, Any], language: Language) -> Generated:
        if self._family is not None:
            given = generation_inputs(inputs)
            if given.keys() == {"input_ids", "attention_mask"}:
                with self._backend.autocast():
                    return self._decode(
                        self._family, self._recipe(language), given["input_ids"], given["attention_mask"]
                    )
            self._step_aside(f"it takes input_ids and attention_mask, and the batch has {', '.join(given)}")
        settings, size = self.settings.with_options(dict(language)), find_batch_size(inputs)
        # Only a batch that was enlarged for the fast decoder is cut.
        step = self.batch_size if self.allowance else size
        parts = [take_rows(inputs, slice(start, start + step), size) for start in range(0, size, step)]
        parts = parts if len(parts) > 1 else [dict(inputs)]
        return Generated(join_rows([self._call_generate(part, settings) for part in parts], self.pad_token_id))

    def _decode(self, family: Family, recipe: Recipe, ids: Tensor, mask: Tensor) -> Generated:
        fixed = self._backend.fixed_shapes
        with quick_products(self._base.get_encoder()):
            encoded = encode(self._base, ids, mask, self.batch_size, trim=not fixed)
        if fixed:
            sequences = decode_fixed(family, recipe, encoded, mask.bool(), self._backend.flush)
        else:
            sequences = decode(family, recipe, encoded, mask.bool(), self.allowance)
        return Generated(pad_after_end(sequences.flatten(0, 1), self.settings, self.pad_token_id), encoded)

    @cached_property
    def _host_model(self) -> Any:
        """``generate`` would compile a new graph for every token on the device."""
        self._backend.flush()
        copies: dict[int, Any] = {}
        for tensor in chain(self._model.parameters(), self._model.buffers()):
            on_host = tensor.detach().cpu()
            copies[id(tensor)] = nn.Parameter(on_host, False) if isinstance(tensor, nn.Parameter) else on_host
        return copy.deepcopy(self._model, copies)

    def _call_generate(self, inputs: Mapping[str, Any], settings: Settings) -> Tensor:
        model = self._model
        if self._backend.fixed_shapes:
            model, inputs = self._host_model, send_to_device(inputs, "cpu")
        prompt = 0
        given: Mapping[str, Any]
        if is_decoder_only(model):
            given = left_padded_prompts(inputs, self.pad_token_id)
            prompt = given["input_ids"].shape[1]
            settings = settings.with_options(self._fit_after_prompt(prompt, settings))
        else:
            given = in_precision_of(model, generation_inputs(inputs))
        options = {"synced_gpus": True, **settings.options} if self.sharded else settings.options
        with (
            shadow(base_model(model), generation_config=copy.deepcopy(settings.config)),
            whole_parameters(model),
            self._backend.autocast(),
        ):
            output = model.generate(**given, **options)
        sequences = output["sequences"] if isinstance(output, Mapping) else output
        return pad_after_end(sequences[:, prompt:], settings, self.pad_token_id)

    def _fit_after_prompt(self, prompt: int, settings: Settings) -> dict[str, Any]:
        options = {"pad_token_id": self.pad_token_id} if settings.config.pad_token_id is None else {}
        if (room := position_limit(self._base)) is None or settings.limit is None:
            return options
        if prompt >= room:
            raise ValueError(
                f"A prompt of {prompt} tokens leaves no room in the model's {room} positions: truncate it."
            )
        return {**options, "max_new_tokens": min(settings.limit, room - prompt)}
