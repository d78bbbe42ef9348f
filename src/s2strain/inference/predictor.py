"""Text or audio in, text out, with a run's own settings."""

import copy
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import cast, overload

import torch
from torch import nn

from ..backends import decided_by_rank_zero
from ..backends.inference import inference_backend
from ..config.checks import check_count
from ..config.data import DEFAULT_MAX_SOURCE_LENGTH, END, MIDDLE, CorpusSettings, LengthSettings, PromptSettings
from ..config.job import with_own_names
from ..config.values import as_data
from ..data.audio_columns import AudioColumns
from ..data.example import Example
from ..data.formats.choice import Format, choose_format
from ..data.formats.speech import SpeechFormat
from ..data.given import Input, as_examples, is_one
from ..data.inputs import InputRows
from ..data.outputs import holds_json_lines, open_output, subtitle_suffix
from ..data.row_format import TokenizerOptions, size_of
from ..data.token_ids import groups
from ..errors import InputError
from ..generation.generator import Generator
from ..generation.options import checked_settings, generation_layers, option_names
from ..logs import LogOnce, get_logger, warn
from ..models import adapter_for
from ..models.chat_setup import ready_for_chat
from ..models.chat_template import answer_ends
from ..models.decoding import TextDecoder
from ..models.kinds import Kind
from ..models.token_layers import without_token_layers
from ..models.whisper import Whisper
from ..models.wrappers import TextProcessor, tokenizer_of
from ..reporting.predictions import OWN_KEYS, Prediction, Progress, as_text, write_lines, write_subtitles
from ..runs.stored_run import StoredRun
from ..types import Message, Options
from .predicting import Predicting
from .run_files import check_files, open_input, usual_columns
from .run_model import RunModel, known_options
from .sentences import BySentence, ShortOutputs
from .unlabelled import UnlabelledRows

_WINDOW_ROWS = 4096
_WINDOW_CHARACTERS = 4_000_000
_WINDOW_BYTES_OF_SOUND = 256_000_000
_WHISPERS_OWN = ("suppress_tokens", "begin_suppress_tokens", "is_multilingual", "max_initial_timestamp_index")


class Predictor:
    """Generates text: ``Predictor.from_pretrained("runs/de")(texts)``.

    An input is a text, or for a decoder-only model also a list of messages; or a row with columns as a data file
    has them. For Whisper it is such a row, an audio file's path or bytes, a cell of an audio column, or an array of
    samples at the model's rate, of any length.

    Args:
        model: Runs on the device that it is on, and is left as it is.
        tokenizer: For Whisper, its processor.
        source_prefix: Put before each source.
        max_source_length: In tokens, and within the model's positions. Longer sources are truncated, with a warning.
        truncation: What they lose: their "middle" or their "end". By default a chat's prompt loses its middle, and an
            encoder's source its end, as with a tokenizer's own truncation.
        batch_size: How many of the longest rows fit in memory. Shorter ones travel in larger batches.
        seed: For sampling.
        autocast: The dtype of mixed precision.
        distributed: Share the work among a launcher's processes. Each must make the same calls, and gets the results
            for rank 0's texts.
        split_sentences: Predict for each sentence of a source by itself, and join the outputs. Line breaks stay.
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
        truncation: str | None = None,
        batch_size: int = 16,
        seed: int = 42,
        autocast: torch.dtype | None = None,
        distributed: bool = False,
        split_sentences: bool = False,
        fast_decoding: bool = True,
        cuda_graphs: bool = True,
        **generation: object,
    ) -> None:
        adapter = adapter_for(model)
        if not adapter.can_generate:
            raise InputError(f"Predictor takes models that generate, which {type(adapter.model).__name__} does not.")
        is_chat = Kind.of(adapter.model.config, type(adapter.model).__name__) is Kind.CHAT
        if is_chat:
            tokenizer = copy.deepcopy(tokenizer_of(tokenizer))
            ready_for_chat(tokenizer)
            generation.setdefault("eos_token_id", answer_ends(adapter.model.generation_config, tokenizer))
        self.model = model
        self.tokenizer = tokenizer_of(tokenizer)
        self.source_prefix = source_prefix or ""
        check_count("batch_size", batch_size)
        check_count("max_source_length", max_source_length, self.tokenizer.num_special_tokens_to_add() + 1)
        spoken = {key: generation.pop(key, None) for key in ("language", "task") if isinstance(adapter, Whisper)}
        self._layers: list[Options] = [{"seed": seed}, *generation_layers(model, generation)]
        self._settings = checked_settings(model, self._layers)
        self._options = TokenizerOptions(
            prefix=self.source_prefix,
            max_source=max_source_length,
            max_target=self._settings.limit or 1,
            max_rows=None,
            keep_texts=True,
            keep_all=True,
            truncation=LengthSettings.of({"truncation": truncation or (MIDDLE if is_chat else END)}).truncation,
        )
        config = self._settings.config
        self._spoken = {key: value or getattr(config, key, None) for key, value in spoken.items()}
        self._processor = tokenizer
        self.row_format = self._format_with(self._options)
        self._rate = self.row_format.extractor.sampling_rate if isinstance(self.row_format, SpeechFormat) else None
        if split_sentences and self._rate:
            raise InputError("split_sentences is for text, and Whisper's sources are sound. Drop it.")
        self.split_sentences = split_sentences
        self.batch_size = batch_size
        self._decoding: Options = {"fast": fast_decoding, "cuda_graphs": cuda_graphs}
        self._backend = inference_backend(adapter.model.device, autocast, distributed)
        self._log_once = LogOnce()
        # Known only for a model that was loaded here.
        self.run: StoredRun | None = None
        self._columns = usual_columns(None, None)
        self._prompt = PromptSettings.of(spoken)
        self._length_ratio: float | None = None

    @classmethod
    def from_pretrained(cls, path: str | Path, **options: object) -> "Predictor":
        """With the prefix, languages, lengths, seed and generation options that the run had.

        Args:
            path: A run's folder, one of its checkpoints, an adapter, an exported folder, or a model on the Hub.
            options: Override the run's: the arguments above, options of ``generate``, and ``device``, ``dtype``,
                ``source_lang``, ``target_lang``, ``forced_bos_token``, ``language`` and ``task`` (for Whisper),
                ``corpus`` (of a mixture, for its prefix and languages), ``base_model`` (for an adapter),
                ``load_in_4bit``, ``tokenizer_name``, ``model_revision``, ``cache_dir`` and ``trust_remote_code``.
        """
        return cls.from_run_model(RunModel.find(path, options))

    @classmethod
    def from_run_model(cls, source: RunModel) -> "Predictor":
        model, tokenizer = source.load()
        source.check_prompt_is_known(tokenizer)
        predictor = cls(model.to(source.device), tokenizer, **source.predictor_arguments)
        if "target_lang" in source.given and not hasattr(tokenizer, "src_lang"):
            warn("target_lang does not change what this model writes: its tokenizer has no language codes.")
        predictor.run = source.saved.run
        predictor._prompt = source.prompt
        predictor._read_as_trained(source)
        return predictor

    def _read_as_trained(self, source: RunModel) -> None:
        record = source.saved.record
        self._columns = usual_columns(source.saved.run, record)
        if record is None:
            return
        self._length_ratio = record.length_ratio
        has_set_length = bool(record.max_target_length or record.row_rules == 1 or source.generation)
        self.row_format = self._format_with(
            replace(self._options, row_rules=record.row_rules, has_set_length=has_set_length)
        )

    def _format_with(self, options: TokenizerOptions) -> Format:
        config = adapter_for(self.model).model.config
        return choose_format(config, self._processor, self._settings.config, options, PromptSettings.of(self._spoken))

    @property
    def max_source_length(self) -> int:
        return self.row_format.options.max_source

    @property
    def settings(self) -> Options:
        """What the outputs depend on, besides the weights."""
        languages = self._prompt.model_dump(exclude={"source_prefix"})
        described = self._settings.describe()
        if self._rate:
            shown = {key: value for key, value in described.items() if key not in _WHISPERS_OWN}
            return {**languages, **shown, **self._spoken}
        own = {"source_prefix": self.source_prefix, "max_source_length": self.max_source_length}
        own["truncation"] = self._options.truncation
        if self.split_sentences:
            own["split_sentences"] = True
        return {**languages, **own, **described}

    @overload
    def __call__(self, texts: str | Path | Sequence[Message], **generation: object) -> str: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, texts: Iterable[Input], **generation: object) -> list[str]: ...
    def __call__(self, texts: Input | Iterable[Input], **generation: object) -> str | list[str]:
        """One output for each input, in order, or a string for a single one. ``generation`` holds for this call.

        With ``return_timestamps``, a transcript has Whisper's marks of time. ``stream`` gives them as segments.
        """
        with closing(Progress(len(texts) if isinstance(texts, list) else None, self._is_first)) as progress:
            windows = self._windows(texts, None, progress, generation)
            outputs = [as_text(each) for window in windows for each in window]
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
        keep_columns: str | Sequence[str] = (),
        **reading: object,
    ) -> int:
        """Writes one line for each row of a data file, and returns how many. "-" is standard input.

        Args:
            output: Is whole or absent, and never replaces an input or a file of the run. By default standard output.
                A name that ends in ``.srt`` or ``.vtt`` gets the subtitles of one recording.
            jsonl: Write the source and the scores too, as for a name that ends in ``.jsonl``.
            keep_columns: Of the input, to copy into JSON Lines.
            reading: The config keys that say how to read a file, such as ``source_column`` and ``encoding``.
        """
        _check_not_set_once(reading.keys() - {"source_lang", "target_lang"})
        as_json = holds_json_lines(output) or jsonl
        generation: dict[str, object] = {"output_scores": as_json}
        suffix = subtitle_suffix(output)
        if suffix and as_json:
            raise InputError(f"{output} is a name for subtitles. Drop jsonl, or name a .jsonl file.")
        if suffix:
            generation["return_timestamps"] = True
        columns = replace(self._columns, kept=_checked_columns(keep_columns, as_json))
        several = (self._settings.config.num_return_sequences or 1) > 1
        if several and not as_json:
            self._log_once.warn("Text holds the first sequence for each row. For all of them, write a .jsonl file.")
        with ExitStack() as stack:
            sources = InputRows(iter(()), None)
            file = None
            if self._is_first:
                check_files(self.run, str(input), output)
                keys = with_own_names({key: as_data(value) for key, value in reading.items()})
                opened = open_input(
                    self.run, str(input), window == 1, self._prompt, keys, self.row_format, columns, output
                )
                sources = stack.enter_context(opened)
                file = stack.enter_context(open_output(output))
            progress = stack.enter_context(closing(Progress(sources.rows, self._is_first and not sources.as_typed)))
            if sources.as_typed:
                window = 1
            windows = self._windows(sources.texts, window, progress, generation)
            if suffix:
                write_subtitles(windows, file, suffix)
            else:
                write_lines(windows, file, progress, as_json, several)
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
        generation = dict(generation)
        row_format = self.row_format
        columns = self._columns
        if isinstance(row_format, SpeechFormat):
            spoken = {key: generation.pop(key) for key in self._spoken if key in generation}
            row_format = replace(row_format, **spoken)
            audio = AudioColumns.of(CorpusSettings(split="test", prompt=self._prompt.updated(spoken)))
            columns = replace(columns, audio=replace(audio, rate=self._rate))
        _check_not_set_once(generation.keys() - {*option_names()})
        if size is None:
            size = _WINDOW_ROWS * backend.world_size
        check_count("window", size)
        settings = checked_settings(self.model, [*self._layers, *generation_layers(self.model, generation)])
        if settings.config.stop_strings:
            settings = settings.with_options({"tokenizer": self.tokenizer})
        # A model that was trained with marks writes them unasked, and they are then left out.
        with_times = bool(settings.options.get("return_timestamps"))
        if with_times:
            settings = settings.with_options({"return_segments": True})
        if is_one(texts, bool(self._rate)):
            texts = [texts]
        room = _WINDOW_BYTES_OF_SOUND if self._rate else _WINDOW_CHARACTERS
        windows = groups(
            as_examples(cast(Iterable[object], texts), columns),
            size_of,
            room * backend.world_size,
            size,
        )
        options = {**self._decoding, "batch_size": self.batch_size, "pad_token_id": self.tokenizer.pad_token_id}
        with _evaluating(self.model):
            generator = Generator(self.model, settings, backend, self._log_once, **options)
        predict: Callable[[list[Example]], list[Prediction]] = Predicting(
            row_format,
            UnlabelledRows(generator, backend, self._log_once),
            TextDecoder(self.tokenizer, settings.config),
            with_times,
            progress.tally,
            lambda count: progress.advance(count * backend.world_size),
        )
        short = ShortOutputs(None if self.split_sentences else self._length_ratio, self._prompt.source_lang)
        if self.split_sentences:
            if (settings.config.num_return_sequences or 1) > 1:
                raise InputError("split_sentences gives one output for each row. Drop num_return_sequences.")
            predict = BySentence(predict, self._prompt.source_lang)
        while sources := decided_by_rank_zero(backend, lambda: next(windows, None)):
            with _evaluating(self.model):
                predictions = predict(sources)
            predictions = [
                replace(own, columns=dict(row.kept)) if row.kept else own
                for own, row in zip(predictions, sources, strict=True)
            ]
            progress.add(predictions)
            short.add(predictions)
            yield predictions
        progress.warn_of_losses(self.max_source_length, settings.limit)
        short.hint()


def _checked_columns(names: str | Sequence[str], as_json: bool) -> tuple[str, ...]:
    kept = (names,) if isinstance(names, str) else tuple(names or ())
    if kept and not as_json:
        raise InputError("keep_columns needs JSON Lines. Name a .jsonl output, or pass jsonl.")
    for name in kept:
        if name in OWN_KEYS:
            raise InputError(f"keep_columns: the output has a key {name!r} of its own. Rename that column.")
    return kept


def _check_not_set_once(names: Iterable[str]) -> None:
    misplaced = sorted({*names} & {*known_options()})
    if misplaced:
        raise InputError(f"{misplaced[0]} is set when the predictor is made: pass it to Predictor.from_pretrained.")


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        with without_token_layers(model):
            yield
    finally:
        for module in training:
            module.training = True
