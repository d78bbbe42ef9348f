"""A batch that has long recordings, in the parts that Whisper's ``generate`` can take."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ..data.formats.sound_features import LongRecording, long_features
from ..models import Language
from ..types import IGNORED, Inputs
from .languages import rows_by_language

Recordings = Sequence[LongRecording | None]
"""For each row of a batch; ``None`` for a clip that the model hears at once."""
LONG_FORM = {"return_timestamps": True, "return_segments": True}
# Recordings share a batch while their features take no more room than this many batches of clips.
_BATCHES_OF_ROOM = 4


def long_batches(
    recordings: Recordings, languages: list[Language], batch_size: int, device: torch.device
) -> Iterator[tuple[np.ndarray, Inputs, Language]]:
    """Each one's rows, inputs and language. The inputs are made when they are asked for."""
    for language, rows in rows_by_language(languages).items():
        found = {row: recordings[row] for row in rows.tolist()}
        left = [(row, recording) for row, recording in found.items() if recording is not None]
        left.sort(key=lambda pair: -pair[1].most_frames)
        while left:
            longest = left[0][1]
            room = _BATCHES_OF_ROOM * batch_size * longest.extractor.nb_max_frames
            count = min(max(room // longest.most_frames, 1), batch_size)
            own_rows, own = zip(*left[:count], strict=True)
            del left[:count]
            yield np.array(own_rows), {name: value.to(device) for name, value in long_features(own).items()}, language


def with_long_labels(labels: Tensor, recordings: Recordings) -> Tensor:
    """They were kept from the loss, and a metric may need them."""
    rows = list(labels)
    for row, recording in enumerate(recordings):
        if recording is not None and recording.labels is not None:
            rows[row] = labels.new_tensor(recording.labels)
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=IGNORED)
