"""What the trainer does for the rows and the model of a config, in a run and in a sweep."""

from contextlib import ExitStack
from typing import Any

import numpy as np
from torch import nn
from transformers.trainer_utils import TrainOutput

from ..data.ceiling import Ceiling
from ..data.needs import spelling_cure
from ..errors import checking_input
from ..generation.settings import GenerationSettings
from ..models.token_rows import mask_gradients, thawed_weights
from ..models.wrappers import base_model, is_sharded
from ..trainer import Seq2SeqTrainer
from ..types import Rows
from ..upstream.internals import explicit_generation_options
from .setup import JobSetup


class ConfigTrainer(Seq2SeqTrainer):
    def __init__(self, setup: JobSetup, **options: Any) -> None:
        self._setup = setup
        self._while_training = ExitStack()
        # Upstream's error for a tracker that is not installed.
        with checking_input(RuntimeError) if setup.args.report_to else checking_input():
            super().__init__(**setup.trainer_options(), **options)
        self._set_generation_limit()

    def _set_generation_limit(self) -> None:
        """One that the trainer derived from each data set could not be saved with the model."""
        setup = self._setup
        names = ("max_length", "max_new_tokens")
        is_users = not setup.inherits_limit and any(name in self._generation_options() for name in names)
        if self.args.predict_with_generate and not is_users:
            self.args.generation_max_length = setup.generation_limit

    def _seen_rows(self, rows: Rows) -> np.ndarray | None:
        return self._setup.seen_rows(rows)

    def _has_our_rows(self) -> bool:
        return self._setup.config.row_rules > 1

    def _inherited_options(self) -> list[str]:
        spec = self._setup.spec
        names = set(explicit_generation_options(base_model(self.model).generation_config))
        if spec.forced_bos_token or self._setup.model.has_language_codes:
            names.discard("forced_bos_token_id")
        return sorted(names)

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        ready = super()._prepare_for_training(*args, **kwargs)
        if not is_sharded(self.model):
            for handle in mask_gradients(self.model):
                self._while_training.enter_context(handle)
        if self._log_once.is_new("ceiling") and self.is_world_process_zero():
            self._report_ceiling()
        return ready

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        with self._while_training:
            return super().train(*args, **kwargs)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        with checking_input(TypeError):
            return super().create_optimizer(*args, **kwargs)

    def create_scheduler(self, *args: Any, **kwargs: Any) -> Any:
        with checking_input(TypeError):
            return super().create_scheduler(*args, **kwargs)

    def get_decay_parameter_names(self, model: nn.Module) -> list[str]:
        frozen_but_for_rows = tuple(thawed_weights(model))
        return [name for name in super().get_decay_parameter_names(model) if not name.endswith(frozen_but_for_rows)]

    def _report_ceiling(self) -> None:
        setup = self._setup
        settings = GenerationSettings.resolve(self.model, *self._generation_layers())
        split = "validation" if "validation" in setup.splits else "train"
        cure = spelling_cure(setup.config.model, setup.tokens.obstacle, split == "train")
        cut_at = setup.config.lengths.max_target_length
        limit = settings.limit if self.args.predict_with_generate else None
        for (name, corpus), survey in zip(setup.splits[split].items(), setup.sources.surveys(split), strict=True):
            metrics = setup.metrics.by_prefix.get(f"eval_{name}", setup.metrics)
            limits = (cut_at, limit) if corpus.has_length_limit else (None, None)
            ceiling = Ceiling(corpus.format, cure, *limits, settings.config)
            ceiling.report(survey.targets, metrics, corpus.source.name)
