"""Text in, text out, with a run's own settings."""

import math
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import overload

import torch
from torch import nn
from transformers import PreTrainedTokenizerBase

from .backends import decided_by_rank_zero
from .backends.inference import inference_backend
from .checkpoints.stored_run import StoredRun
from .data.inputs import Sources
from .data.outputs import holds_json_lines, open_output
from .data.token_ids import encode, groups
from .escaping import printable
from .evaluation.run_files import open_input
from .evaluation.run_model import RunModel, known_options
from .evaluation.unlabelled import UnlabelledRows
from .generation.generator import Generator
from .generation.options import checked_settings, generation_layers, option_names
from .logs import LogOnce, get_logger, warn
from .metrics.text import decode
from .models import adapter_for
from .options import DEFAULT_MAX_SOURCE_LENGTH, check_count
from .reporting.predictions import Prediction, Progress, as_line
from .types import Options

_WINDOW_ROWS, _WINDOW_CHARACTERS = 4096, 4_000_000


class Predictor:
    """Generates text with an encoder-decoder: ``Predictor.from_pretrained("runs/de")(texts)``.

    Args:
        model: Runs on the device that it is on, and is left as it is.
        source_prefix: Put before each source.
        max_source_length: In tokens, and within the model's positions. Longer sources are truncated, with a warning.
        batch_size: How many of the longest rows fit in memory. Shorter ones travel in larger batches.
        seed: For sampling.
        autocast: The dtype of mixed precision.
        distributed: Share the work among a launcher's processes. Each must make the same calls, and gets the results
            for rank 0's texts.
        generation: Options of ``generate``, over the model's generation config. Without a limit in either, outputs
            may have 256 tokens.
    """

    def __init__(
        self,
        model: nn.Module,
        tokenizer: PreTrainedTokenizerBase,
        *,
        source_prefix: str = "",
        max_source_length: int = DEFAULT_MAX_SOURCE_LENGTH,
        batch_size: int = 16,
        seed: int = 42,
        autocast: torch.dtype | None = None,
        distributed: bool = False,
        fast_decoding: bool = True,
        cuda_graphs: bool = True,
        **generation: object,
    ) -> None:
        adapter = adapter_for(model)
        if adapter.decoder_only or not adapter.can_generate or adapter.model.main_input_name != "input_ids":
            raise ValueError(f"Predictor takes text encoder-decoders, which {type(adapter.model).__name__} is not.")
        check_count("batch_size", batch_size)
        check_count("max_source_length", max_source_length, tokenizer.num_special_tokens_to_add() + 1)
        self.model, self.tokenizer, self.source_prefix = model, tokenizer, source_prefix or ""
        room = getattr(adapter.model.config, "max_position_embeddings", None)
        self.max_source_length, self.batch_size = min(max_source_length, room or sys.maxsize), batch_size
        self._layers: list[Options] = [{"seed": seed}, *generation_layers(model, generation)]
        self._settings = checked_settings(model, self._layers)
        self._decoding: Options = {"fast": fast_decoding, "cuda_graphs": cuda_graphs}
        self._backend = inference_backend(adapter.model.device, autocast, distributed)
        self._log_once = LogOnce()
        # Known only for a model that was loaded here.
        self.run: StoredRun | None = None
        self.languages: Options = {}

    @classmethod
    def from_pretrained(cls, path: str | Path, **options: object) -> "Predictor":
        """With the prefix, languages, lengths, seed and generation options that the run had.

        Args:
            path: A run's folder, one of its checkpoints, an adapter, an exported folder, or a model on the Hub.
            options: Override the run's: the arguments above, options of ``generate``, and ``device``, ``dtype``,
                ``source_lang``, ``target_lang``, ``forced_bos_token``, ``base_model`` (for an adapter),
                ``tokenizer_name``, ``model_revision``, ``cache_dir`` and ``trust_remote_code``.
        """
        return cls.from_run_model(RunModel.find(path, options))

    @classmethod
    def from_run_model(cls, source: RunModel) -> "Predictor":
        options, (model, tokenizer) = source.predictor_options, source.load(source.dtype)
        predictor = cls(model.to(source.device), tokenizer, **options)
        if "target_lang" in source.given and not hasattr(tokenizer, "src_lang"):
            warn("target_lang does not change what this model writes: its tokenizer has no language codes.")
        predictor.run = source.saved.run
        predictor.languages = {key: source.keys.get(key) for key in ("source_lang", "target_lang")}
        return predictor

    @property
    def settings(self) -> Options:
        """What the outputs depend on, besides the weights."""
        own = {"source_prefix": self.source_prefix, "max_source_length": self.max_source_length}
        return {**self.languages, **own, **self._settings.describe()}

    @overload
    def __call__(self, texts: str, **generation: object) -> str: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, texts: Iterable[str], **generation: object) -> list[str]: ...
    def __call__(self, texts: str | Iterable[str], **generation: object) -> str | list[str]:
        """One output for each text, in order, or a string for a string. ``generation`` holds for this call."""
        with closing(Progress(len(texts) if isinstance(texts, list) else None, self._is_first)) as progress:
            outputs = [each.text for window in self._windows(texts, None, progress, generation) for each in window]
        return outputs[0] if isinstance(texts, str) else outputs

    def stream(self, texts: Iterable[str], *, window: int | None = None, **generation: object) -> Iterator[Prediction]:
        """A ``Prediction`` for each text, in order, with its score and the n best.

        Args:
            window: How many texts are read ahead and sorted; by default 4,096 for each rank. Memory does not grow
                beyond that.
        """
        with closing(Progress(None, shown=False)) as progress:
            for predictions in self._windows(texts, window, progress, {**generation, "output_scores": True}):
                yield from predictions

    def predict_file(
        self,
        input: str | Path,
        output: str | Path | None = None,
        *,
        jsonl: bool = False,
        window: int | None = None,
        **reading: object,
    ) -> int:
        """Writes one line for each row of a data file, and returns how many. "-" is standard input.

        Args:
            output: Is whole or absent, and never replaces an input or a file of the run. By default standard output.
            jsonl: Write the source and the scores too, as for a name that ends in ``.jsonl``.
            reading: The config keys that say how to read a file, such as ``source_column`` and ``encoding``.
        """
        _check_not_set_once(reading.keys() - {"source_lang", "target_lang"})
        as_json, several = holds_json_lines(output) or jsonl, (self._settings.config.num_return_sequences or 1) > 1
        if several and not as_json:
            self._log_once.warn("Text holds the first sequence for each row. For all of them, write a .jsonl file.")
        with ExitStack() as stack:
            sources, file = Sources(iter(()), None), None
            if self._is_first:
                keys = {**self.languages, **reading}
                sources = stack.enter_context(open_input(self.run, str(input), output, window == 1, keys))
                file = stack.enter_context(open_output(output))
            progress = stack.enter_context(closing(Progress(sources.rows, self._is_first and not sources.as_typed)))
            window, shown = 1 if sources.as_typed else window, printable if file and file.isatty() else str
            for predictions in self._windows(sources.texts, window, progress, {"output_scores": as_json}):
                if file is not None:
                    progress.clear()
                    file.writelines(shown(as_line(each, as_json, several)) + "\n" for each in predictions)
                    file.flush()
        where = "" if output in (None, "-") else f" They are in {output}."
        get_logger().info(f"Predicted {progress.rows:,} row(s) in {time.monotonic() - progress.began:,.1f} s.{where}")
        return progress.rows

    @property
    def _is_first(self) -> bool:
        return self._backend.rank == 0

    def _windows(
        self, texts: Iterable[str], size: int | None, progress: Progress, generation: Options
    ) -> Iterator[list[Prediction]]:
        backend = self._backend
        _check_not_set_once(generation.keys() - {*option_names()})
        check_count("window", size := _WINDOW_ROWS * backend.world_size if size is None else size)
        settings = checked_settings(self.model, [*self._layers, *generation_layers(self.model, generation)])
        if settings.config.stop_strings:
            settings = settings.with_options({"tokenizer": self.tokenizer})
        windows = groups(_checked_texts(texts), len, _WINDOW_CHARACTERS * backend.world_size, size)
        options = {**self._decoding, "batch_size": self.batch_size, "pad_token_id": self.tokenizer.pad_token_id}
        with _evaluating(self.model):
            generator = Generator(self.model, settings, backend, self._log_once, **options)
        rows = UnlabelledRows(generator, backend, self._log_once)
        while sources := decided_by_rank_zero(backend, lambda: next(windows, None)):
            with _evaluating(self.model):
                predictions = self._predict(sources, rows, progress)
            progress.add(predictions)
            yield predictions
        progress.warn_of_losses(self.max_source_length, settings.limit)

    def _predict(self, sources: list[str], rows: UnlabelledRows, progress: Progress) -> list[Prediction]:
        predictions = list(map(Prediction, sources))
        if not (places := [place for place, source in enumerate(sources) if source.strip()]):
            return predictions
        texts = [self.source_prefix + sources[place] for place in places]
        ids, long = encode(self.tokenizer, "text", texts, self.max_source_length)
        progress.unknown.add(self.tokenizer, ids, texts)
        # A text may hold nothing that the tokenizer keeps.
        ids = [row or [rows.generator.pad_token_id] for row in ids]
        result = rows.generate(ids, lambda count: progress.advance(count * self._backend.world_size))
        outputs, truncated = decode(self.tokenizer, result.predictions), set(long)
        scores = [math.nan] * len(outputs) if result.scores is None else result.scores.tolist()
        found = [(text, None if math.isnan(score) else score) for text, score in zip(outputs, scores, strict=True)]
        each = len(found) // len(places)
        for row, place in enumerate(places):
            own, cut = found[row * each : (row + 1) * each], result.cut is not None and bool(result.cut[row * each])
            predictions[place] = Prediction(sources[place], *own[0], own, row in truncated, cut)
        return predictions


def _check_not_set_once(names: Iterable[str]) -> None:
    if misplaced := sorted({*names} & {*known_options()}):
        raise ValueError(f"{misplaced[0]} is set when the predictor is made: pass it to Predictor.from_pretrained.")


def _checked_texts(texts: Iterable[str]) -> Iterator[str]:
    if isinstance(texts, Mapping):
        raise ValueError("Expected a text or a list of texts, but found a mapping. Pass its column of sources.")
    for row, text in enumerate([texts] if isinstance(texts, str) else texts, 1):
        if not isinstance(text, str):
            raise ValueError(f"Row {row}: expected text, but found {type(text).__name__}.")
        yield text


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        yield
    finally:
        for module in training:
            module.training = True
