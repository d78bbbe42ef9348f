"""Text or audio in, text out, with a run's own settings."""

import copy
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import cast, overload

import torch
from torch import nn

from ..backends import decided_by_rank_zero
from ..backends.inference import inference_backend
from ..config.checks import DEFAULT_MAX_SOURCE_LENGTH, check_count, with_column_keys
from ..data.columns import Example
from ..data.formats.choice import Format, choose_format
from ..data.formats.speech import SpeechFormat
from ..data.given import Input, as_pairs, is_one
from ..data.inputs import InputRows
from ..data.messages import Message
from ..data.outputs import holds_json_lines, open_output
from ..data.row_format import TokenizerOptions, size_of
from ..data.sets import HOW_TO_ASK
from ..data.token_ids import groups
from ..errors import InputError
from ..escaping import printable
from ..generation.generator import Generator
from ..generation.options import checked_settings, generation_layers, option_names
from ..logs import LogOnce, get_logger, warn
from ..metrics.text import decode
from ..models import adapter_for
from ..models.chat_template import answer_ends, ready_for_chat
from ..models.kinds import Kind
from ..models.whisper import Whisper
from ..models.wrappers import TextProcessor, tokenizer_of
from ..reporting.predictions import Prediction, Progress, as_line
from ..runs.stored_run import StoredRun
from ..types import Options
from .run_files import open_input
from .run_model import RunModel, known_options
from .unlabelled import UnlabelledRows

_WINDOW_ROWS, _WINDOW_CHARACTERS = 4096, 4_000_000
_WHISPERS_OWN = ("suppress_tokens", "begin_suppress_tokens", "is_multilingual", "max_initial_timestamp_index")


class Predictor:
    """Generates text: ``Predictor.from_pretrained("runs/de")(texts)``.

    An input is a text, or for a decoder-only model also a list of messages. For Whisper it is an audio file's path or
    bytes, a cell of an audio column, or an array of samples at the model's rate.

    Args:
        model: Runs on the device that it is on, and is left as it is.
        tokenizer: For Whisper, its processor.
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
        tokenizer: TextProcessor,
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
        if not adapter.can_generate:
            raise InputError(f"Predictor takes models that generate, which {type(adapter.model).__name__} does not.")
        if Kind.of(adapter.model.config, type(adapter.model).__name__) is Kind.CHAT:
            ready_for_chat(tokenizer := copy.deepcopy(tokenizer_of(tokenizer)))
            generation.setdefault("eos_token_id", answer_ends(adapter.model.generation_config, tokenizer))
        self.model, self.tokenizer, self.source_prefix = model, tokenizer_of(tokenizer), source_prefix or ""
        check_count("batch_size", batch_size)
        check_count("max_source_length", max_source_length, self.tokenizer.num_special_tokens_to_add() + 1)
        spoken = {key: generation.pop(key, None) for key in ("language", "task") if isinstance(adapter, Whisper)}
        self._layers: list[Options] = [{"seed": seed}, *generation_layers(model, generation)]
        self._settings = checked_settings(model, self._layers)
        how = TokenizerOptions(self.source_prefix, max_source_length, self._settings.limit or 1, None, True, True)
        config = self._settings.config
        self._spoken = {key: value or getattr(config, key, None) for key, value in spoken.items()}
        self._format = choose_format(adapter.model.config, tokenizer, config, how, self._spoken)
        self._rate = self._format.extractor.sampling_rate if isinstance(self._format, SpeechFormat) else None
        self.max_source_length, self.batch_size = self._format.options.max_source, batch_size
        self._decoding: Options = {"fast": fast_decoding, "cuda_graphs": cuda_graphs}
        self._backend = inference_backend(adapter.model.device, autocast, distributed)
        self._log_once = LogOnce()
        # Known only for a model that was loaded here.
        self.run: StoredRun | None = None
        self.languages: Options = spoken

    @classmethod
    def from_pretrained(cls, path: str | Path, **options: object) -> "Predictor":
        """With the prefix, languages, lengths, seed and generation options that the run had.

        Args:
            path: A run's folder, one of its checkpoints, an adapter, an exported folder, or a model on the Hub.
            options: Override the run's: the arguments above, options of ``generate``, and ``device``, ``dtype``,
                ``source_lang``, ``target_lang``, ``forced_bos_token``, ``language`` and ``task`` (for Whisper),
                ``corpus`` (of a mixture, for its prefix and languages), ``base_model`` (for an adapter),
                ``tokenizer_name``, ``model_revision``, ``cache_dir`` and ``trust_remote_code``.
        """
        return cls.from_run_model(RunModel.find(path, options))

    @classmethod
    def from_run_model(cls, source: RunModel) -> "Predictor":
        options, (model, tokenizer) = source.predictor_options, source.load(source.dtype)
        source.check_corpus_is_known(tokenizer)
        predictor = cls(model.to(source.device), tokenizer, **options)
        if "target_lang" in source.given and not hasattr(tokenizer, "src_lang"):
            warn("target_lang does not change what this model writes: its tokenizer has no language codes.")
        predictor.run = source.saved.run
        predictor.languages = {key: source.keys.get(key) for key in HOW_TO_ASK if key != "source_prefix"}
        return predictor

    @property
    def settings(self) -> Options:
        """What the outputs depend on, besides the weights."""
        own = {"source_prefix": self.source_prefix, "max_source_length": self.max_source_length}
        described = {
            key: value for key, value in self._settings.describe().items() if not (self._rate and key in _WHISPERS_OWN)
        }
        return {**self.languages, **({} if self._rate else own), **described, **self._spoken}

    @overload
    def __call__(self, texts: str | Path | Sequence[Message], **generation: object) -> str: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, texts: Iterable[Input], **generation: object) -> list[str]: ...
    def __call__(self, texts: Input | Iterable[Input], **generation: object) -> str | list[str]:
        """One output for each input, in order, or a string for a single one. ``generation`` holds for this call."""
        with closing(Progress(len(texts) if isinstance(texts, list) else None, self._is_first)) as progress:
            outputs = [each.text for window in self._windows(texts, None, progress, generation) for each in window]
        return outputs[0] if is_one(texts, bool(self._rate)) else outputs

    def stream(
        self, texts: Iterable[Input], *, window: int | None = None, **generation: object
    ) -> Iterator[Prediction]:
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
            sources, file = InputRows(iter(()), None), None
            if self._is_first:
                keys = {**self.languages, "takes_audio": bool(self._rate), **with_column_keys(reading)}
                opened = open_input(self.run, str(input), output, window == 1, keys, self._format.check)
                sources = stack.enter_context(opened)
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
        self, texts: object, size: int | None, progress: Progress, generation: Options
    ) -> Iterator[list[Prediction]]:
        backend = self._backend
        generation, row_format = dict(generation), self._format
        if isinstance(row_format, SpeechFormat):
            row_format = replace(row_format, **{key: generation.pop(key, own) for key, own in self._spoken.items()})
        _check_not_set_once(generation.keys() - {*option_names()})
        check_count("window", size := _WINDOW_ROWS * backend.world_size if size is None else size)
        settings = checked_settings(self.model, [*self._layers, *generation_layers(self.model, generation)])
        if settings.config.stop_strings:
            settings = settings.with_options({"tokenizer": self.tokenizer})
        pairs = as_pairs([texts] if is_one(texts, bool(self._rate)) else cast(Iterable[object], texts), self._rate)
        windows = groups(pairs, size_of, _WINDOW_CHARACTERS * backend.world_size * (64 if self._rate else 1), size)
        options = {**self._decoding, "batch_size": self.batch_size, "pad_token_id": self.tokenizer.pad_token_id}
        with _evaluating(self.model):
            generator = Generator(self.model, settings, backend, self._log_once, **options)
        rows = UnlabelledRows(generator, backend, self._log_once)
        while sources := decided_by_rank_zero(backend, lambda: next(windows, None)):
            with _evaluating(self.model):
                predictions = self._predict(sources, row_format, rows, progress)
            progress.add(predictions)
            yield predictions
        progress.warn_of_losses(self.max_source_length, settings.limit)

    def _predict(
        self, pairs: list[Example], row_format: Format, rows: UnlabelledRows, progress: Progress
    ) -> list[Prediction]:
        def advance(count: int) -> None:
            progress.advance(count * self._backend.world_size)

        skipped = [
            isinstance(row_format, SpeechFormat) and bool(pair.clip) and not row_format.fits(pair) for pair in pairs
        ]
        predictions = [Prediction(pair.source, skipped=long) for pair, long in zip(pairs, skipped, strict=True)]
        if not (places := [place for place, pair in enumerate(pairs) if pair.source.strip() and not skipped[place]]):
            return predictions
        chosen, truncated = [pairs[place] for place in places], set[int]()
        if isinstance(row_format, SpeechFormat):
            result = rows.for_clips([pair.clip for pair in chosen if pair.clip], row_format, advance)
        else:
            ids, long = row_format.prompts(chosen, progress.tally)
            # A text may hold nothing that the tokenizer keeps.
            result, truncated = rows.for_tokens([row or [rows.generator.pad_token_id] for row in ids], advance), {*long}
        outputs = decode(self.tokenizer, result.predictions)
        scores = [math.nan] * len(outputs) if result.scores is None else result.scores.tolist()
        found = [(text, None if math.isnan(score) else score) for text, score in zip(outputs, scores, strict=True)]
        each = len(found) // len(places)
        for row, place in enumerate(places):
            own, cut = found[row * each : (row + 1) * each], result.cut is not None and bool(result.cut[row * each])
            predictions[place] = Prediction(pairs[place].source, *own[0], own, row in truncated, cut)
        return predictions


def _check_not_set_once(names: Iterable[str]) -> None:
    if misplaced := sorted({*names} & {*known_options()}):
        raise InputError(f"{misplaced[0]} is set when the predictor is made: pass it to Predictor.from_pretrained.")


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        yield
    finally:
        for module in training:
            module.training = True
