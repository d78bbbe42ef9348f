"""Files of sound, and the parts of them that rows name."""

import io
from contextlib import suppress
from pathlib import Path

import jobs
import numpy as np
import pytest
import torch
import transformers as hf
from pytest import approx

from s2strain.config.data import CorpusSettings
from s2strain.data import audio, audio_seeking
from s2strain.data.audio import Clip
from s2strain.data.formats.sound_features import LongRecording, long_features
from s2strain.data.sources import columns_of
from s2strain.errors import InputError

soundfile = pytest.importorskip("soundfile")
soxr = pytest.importorskip("soxr")
ENCODED = {
    "phone.m4a": (44100, "ipod", "aac"),
    "browser.webm": (48000, "webm", "libopus", True),
    "cues.webm": (48000, "webm", "libopus"),
    "voice.opus": (48000, "ogg", "libopus"),
    "piped.flac": (16000, "flac", "flac", True),
    "piped.wav": (16000, "wav", "pcm_s16le", True),
    "constant.mp3": (44100, "mp3", "libmp3lame"),
}


def sweep(rate, seconds):
    """No two parts of it are alike."""
    time = np.arange(round(rate * seconds)) / rate
    return (0.4 * np.sin(2 * np.pi * (100 + 300 * time / seconds) * time)).astype(np.float32)


def write(name, seconds):
    if name in ENCODED:
        rate, *kind = ENCODED[name]
        jobs.encode(name, sweep(rate, seconds), rate, *kind)
    else:
        soundfile.write(name, np.stack([1.5 * sweep(22050, seconds), 0.5 * sweep(22050, seconds)], 1), 22050)
    return name


def example(row, **reading):
    corpus = CorpusSettings.of({"split": "train", "reading": reading})
    return columns_of(corpus, takes_audio=True).example({"text": "a", **row}, "row 1")


def heard(row, **reading):
    return example(row, **reading).clip.located.samples(16000)


def likeness(first, second):
    count = min(len(first), len(second))
    return np.corrcoef(first[:count], second[:count])[0, 1]


@pytest.mark.parametrize("name", [*ENCODED, "a.wav", "a.flac", "a.mp3", "a.ogg", "a.aiff"])
def test_each_format_gives_all_of_its_sound_and_any_part_of_it(name):
    made = sweep(16000, 2.7)
    for clip in (Clip(write(name, 2.7)), Clip(data=Path(name).read_bytes())):
        samples = clip.samples(16000)
        assert len(samples) == approx(len(made), abs=2) and clip.measure().seconds == approx(2.7, abs=1e-3)
        assert likeness(samples, made) > 0.99 and samples.std() == approx(made.std(), rel=0.06)
    for start, end in ((0.1, 0.6), (1.3, 2.05), (2.2, 2.7)):
        part = heard({"audio": name, "start": start, "end": end})
        first = round(16000 * start)
        # WebM counts in milliseconds.
        shifts = range(-17, 18) if name.endswith("webm") else [0]
        assert len(part) == approx(16000 * (end - start), abs=max(shifts) + 1)
        assert max(likeness(part, made[first + shift :]) for shift in shifts) > 0.99
    with pytest.raises(InputError, match="shorter than the 9 seconds"):
        heard({"audio": name, "start": 8, "end": 9})


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE"])
def test_lossless_sound_is_that_of_libsndfile_to_the_bit(subtype, monkeypatch):
    monkeypatch.setattr(audio, "_SAMPLES_AT_ONCE", 1000)
    soundfile.write("a.wav", np.random.default_rng(0).uniform(-1, 1, (9000, 3)), 22050, subtype)
    expected = soundfile.read("a.wav", dtype="float32")[0].mean(1)
    assert np.array_equal(Clip("a.wav").samples(22050), expected)
    assert np.array_equal(Clip("a.wav").samples(16000), soxr.resample(expected, 22050, 16000))


@pytest.mark.parametrize("is_quiet_first", [False, True])
def test_an_mp3_of_variable_rate_without_its_header_is_read_whole(is_quiet_first):
    parts = [np.random.default_rng(0).uniform(-0.5, 0.5, 11025), np.zeros(26460)]
    soundfile.write("a.mp3", np.concatenate(parts[::-1] if is_quiet_first else parts), 22050)
    whole = Path("a.mp3").read_bytes()
    Path("a.mp3").write_bytes(whole[whole.index(whole[:2], whole.index(b"LAME")) :])
    # A length that is guessed from the first packet is far off.
    assert soundfile.info("a.mp3").duration != approx(1.7, rel=0.2)
    assert Clip("a.mp3").measure().seconds == approx(1.75, abs=0.05)


def test_surround_sound_is_mixed_down():
    soundfile.write("a.ogg", sweep(16000, 2)[:, None] * np.linspace(0.5, 1.5, 8), 16000)
    assert Clip("a.ogg").samples(16000)[:30000] == approx(soundfile.read("a.ogg")[0].mean(1)[:30000], abs=1e-5)


def test_joined_mp3_files_are_read_on_past_their_tags():
    Path("both.mp3").write_bytes(2 * Path(write("constant.mp3", 1)).read_bytes())
    assert Clip("both.mp3").measure().seconds == approx(2, abs=0.15)


@pytest.mark.parametrize(("container", "codec"), [("mp3", "libmp3lame"), ("adts", "aac"), ("flac", "flac")])
def test_a_file_without_an_index_is_walked_once_for_all_its_segments(container, codec, monkeypatch):
    monkeypatch.setattr(audio_seeking, "_SECONDS_BETWEEN_LANDMARKS", 1)
    jobs.encode("long", sweep(16000, 6), 16000, container, codec)
    whole = Clip("long").samples(16000)
    before = audio_seeking._known_landmarks.cache_info()
    for start in (5.25, 2.0, 3.5):
        part = Clip("long", start=start, end=start + 0.5).samples(16000)
        assert part == approx(whole[round(16000 * start) :][:8000], abs=0.01)
    after = audio_seeking._known_landmarks.cache_info()
    assert (after.misses - before.misses, after.hits - before.hits) == (1, 2)
    with pytest.raises(InputError, match="shorter than"):
        heard({"audio": "long", "offset": 20})


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.aiff", "constant.mp3", "phone.m4a", "cues.webm"])
def test_a_file_that_is_cut_short_is_refused(name):
    whole = Path(write(name, 1.5)).read_bytes()
    with pytest.raises(InputError, match=r"row 1: cannot read its audio: .*(cut short|damaged)"):
        Clip(data=whole[: len(whole) // 2], where="row 1").measure()


@pytest.mark.parametrize(
    ("container", "codec"),
    [("mp3", "libmp3lame"), ("adts", "aac"), ("flac", "flac"), ("ogg", "libopus"), ("webm", "libopus")],
)
def test_a_hole_in_a_file_never_moves_a_segment(container, codec):
    jobs.encode(
        "long", sweep(16000, 30) + np.random.default_rng(0).normal(0, 0.05, 480000).astype("f"), 16000, container, codec
    )
    stored = Path("long").read_bytes()
    tenth = len(stored) // 10
    Path("holed").write_bytes(stored[: 3 * tenth] + bytes(2 * tenth) + stored[5 * tenth :])
    for start in (None, 11.0):
        with pytest.raises(InputError, match=r"damaged|cut short"):
            Clip("holed", start=start, end=start and start + 2).measure()
    with suppress(InputError):
        pitch = np.abs(np.fft.rfft(Clip("holed", start=22.0, end=23.0).samples(16000))).argmax()
        assert pitch == approx(100 + 20 * 22.5, abs=10)


def test_whole_numbers_span_their_type():
    samples = np.array([0, 2**14, -(2**15)], np.int16)
    for given in (samples, samples.astype(np.int32) << 16, {"array": samples}):
        assert Clip.of(given, "", rate=16000).samples(16000).tolist() == [0, 0.5, -1]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n", "a.wav is a Git LFS pointer"),
        (b"", "damaged"),
        (b"<html>Not found</html>", "is not audio"),
        (b"1\n00:00:00,000 --> 00:00:01,000\nHello\n", "no audio track"),
    ],
)
def test_a_file_that_is_something_else_is_named(content, cause):
    Path("a.wav").write_bytes(content)
    with pytest.raises(InputError, match=f"row 1: .*{cause}"):
        Clip("a.wav", where="row 1").measure()


def test_samples_in_memory_come_back():
    clip = Clip.of({"array": sweep(8000, 1).tolist(), "sampling_rate": 8000}, "row 1")
    assert np.array_equal(clip.samples(8000), sweep(8000, 1))
    assert np.array_equal(soundfile.read(io.BytesIO(clip.data), dtype="float32")[0], sweep(8000, 1))
    for array, cause in (([], "holds no sound"), ([0.0, np.inf], "not numbers"), ([[0.0], [0.1]], "one channel")):
        with pytest.raises(InputError, match=cause):
            Clip.of({"array": array, "sampling_rate": 8000}, "row 1").measure()


@pytest.mark.parametrize(
    ("times", "start", "end"),
    [
        ({"offset": 1, "duration": 0.5}, 1, 1.5),
        ({"Start": "0:01.25", "End": "00:00:02,000"}, 1.25, 2),
        ({"start_time": "1,5", "end_time": 2, "duration": 0.5}, 1.5, 2),
        ({"offset": 3, "duration": None}, 3, 3.7),
        ({"start": 3, "end": -1}, 3, 3.7),
        ({"start": 3, "end": 3.9}, 3, 3.7),
        ({"offset": "", "duration": 1.5}, 0, 1.5),
        # The file's own length, rounded or in milliseconds.
        ({"duration": 3}, 0, 3.7),
        ({"duration": 3.65}, 0, 3.7),
        ({"duration": 3700}, 0, 3.7),
        # It has been cut from a longer one.
        ({"begin_time": 120.3, "end_time": 124}, 0, 3.7),
        ({"start": 0.3, "end": 4}, 0, 3.7),
    ],
)
def test_a_rows_times_choose_its_samples(times, start, end):
    soundfile.write("a.wav", sweep(16000, 3.7), 16000, "FLOAT")
    assert np.array_equal(heard({"audio": "a.wav", **times}), sweep(16000, 3.7)[int(16000 * start) : int(16000 * end)])


@pytest.mark.parametrize(
    ("times", "cause"),
    [
        ({"start": 500, "end": 1500}, "shorter than the 1500 seconds"),
        ({"start": 0.5, "end": 4}, "shorter than the 4 seconds"),
        ({"start": 1, "end": 1}, "would end at 1 seconds, but begins at 1"),
        ({"offset": -2}, "offset must be seconds"),
        ({"start": "2024-03-01"}, "start must be seconds"),
        ({"offset": 0, "start": 1}, "begin at 0 by offset and 1 by start"),
        ({"start": 0, "end": 1, "duration": 2}, "end at 1 by end and 2 by duration"),
    ],
)
def test_times_that_cannot_be_right_are_refused_with_the_key_that_settles_it(times, cause):
    soundfile.write("a.wav", sweep(16000, 2), 16000)
    with pytest.raises(InputError, match=f"row 1: .*{cause}.*whole_recordings"):
        heard({"audio": "a.wav", **times})
    assert len(heard({"audio": "a.wav", **times}, whole_recordings=True)) == 32000


def test_the_features_of_long_recordings_are_the_extractors(monkeypatch):
    monkeypatch.setattr(audio, "_SAMPLES_AT_ONCE", 5000)
    extractor = hf.WhisperFeatureExtractor(chunk_length=1)
    # The loudest part comes last, and decides how silence looks in the first.
    noise = np.random.default_rng(0).uniform(-1, 1, 60000) * np.linspace(-0.3, 1, 60000).clip(0)
    recordings = []
    for count, rate in ((60000, 22050), (16161, 16000), (32000, 16000), (20480 + 7, 16000)):
        soundfile.write(f"{count}.wav", noise[:count], rate, "FLOAT")
        recordings.append(LongRecording(Clip(f"{count}.wav"), extractor))
    made = long_features(recordings)
    for recording, features, mask in zip(recordings, made["input_features"], made["attention_mask"], strict=True):
        samples = soxr.resample(*soundfile.read(recording.clip.path, dtype="float32"), 16000)
        (expected,) = extractor(samples, sampling_rate=16000, truncation=False, return_tensors="pt").input_features
        torch.testing.assert_close(features[:, mask.bool()], expected, atol=1e-5, rtol=0)
