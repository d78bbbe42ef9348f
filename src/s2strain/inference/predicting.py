"""From one window of examples to their predictions."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from ..data.audio import Clip
from ..data.example import Example
from ..data.formats.chat import ChatFormat
from ..data.formats.choice import Format
from ..data.formats.speech import SpeechFormat
from ..data.formats.text import TextFormat
from ..data.row_format import Tally
from ..evaluation.results import Result
from ..generation.segments import TimedTokens
from ..models.decoding import TextDecoder
from ..reporting.predictions import Prediction
from ..transcripts import Segment
from .unlabelled import UnlabelledRows


@dataclass
class Predicting:
    """
    Args:
        with_times: The predictions are to have segments.
        after_batch: Is told how many rows it had.
    """

    row_format: Format
    rows: UnlabelledRows
    decoder: TextDecoder
    with_times: bool
    tally: Tally
    after_batch: Callable[[int], object]

    def __call__(self, examples: list[Example]) -> list[Prediction]:
        predictions = [Prediction(own.source, segments=[] if self.with_times else None) for own in examples]
        places = [place for place, own in enumerate(examples) if own.source.strip()]
        if not places:
            return predictions
        chosen = [examples[place] for place in places]
        if isinstance(self.row_format, SpeechFormat):
            found = self._of_clips(chosen, self.row_format)
        else:
            found = self._of_texts(chosen, self.row_format)
        for place, prediction in zip(places, found, strict=True):
            predictions[place] = prediction
        return predictions

    def _of_texts(self, examples: list[Example], row_format: TextFormat | ChatFormat) -> Iterator[Prediction]:
        ids, truncated = row_format.prompts(examples, self.tally)
        # A text may hold nothing that the tokenizer keeps.
        result = self.rows.for_tokens([row or [self.rows.generator.pad_token_id] for row in ids], self.after_batch)
        for row, prediction in enumerate(self._decoded(examples, result)):
            yield replace(prediction, truncated=row in truncated)

    def _of_clips(self, examples: list[Example], speech: SpeechFormat) -> Iterator[Prediction]:
        clips = [own.clip for own in examples if own.clip]
        result, segments = self.rows.for_clips(clips, speech, self.after_batch)
        for row, prediction in enumerate(self._decoded(examples, result)):
            if self.with_times:
                prediction = replace(prediction, segments=list(self._segments(clips[row].located, segments[row])))
            yield prediction

    def _segments(self, clip: Clip, found: list[TimedTokens]) -> Iterator[Segment]:
        # The model hears padding after the clip's end, and may put a mark there.
        seconds = clip.measure().seconds
        for timed, text in zip(found, self.decoder.texts([own.tokens for own in found]), strict=True):
            start, end = (round((clip.start or 0) + min(time, seconds), 3) for time in (timed.start, timed.end))
            if text:
                yield Segment(start, end, text)

    def _decoded(self, examples: list[Example], result: Result) -> Iterator[Prediction]:
        outputs = list(self.decoder.outputs(result.predictions))
        scores = [math.nan] * len(outputs) if result.scores is None else result.scores.tolist()
        scores = [None if math.isnan(score) else score for score in scores]
        found = [(output.text, score) for output, score in zip(outputs, scores, strict=True)]
        each = len(found) // len(examples)
        for row, example in enumerate(examples):
            own = found[row * each : (row + 1) * each]
            cut = result.cut is not None and bool(result.cut[row * each])
            yield Prediction(example.source, *own[0], own, cut=cut, reasoning=outputs[row * each].reasoning)
