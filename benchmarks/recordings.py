"""Time and peak memory to transcribe one recording, as it grows. Needs Linux and espeak-ng, which speaks it."""

import io
import multiprocessing
import random
import subprocess
import tempfile
import wave
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import common
import transformers as hf

import s2strain
from s2strain.data.audio import Clip

RATE = 16000
ESPEAK_RATE = 22050
PEOPLE = ["My sister", "The doctor", "Our teacher", "A young man", "His mother", "The old farmer"]
DEEDS = ["opened the window", "found a letter", "bought some bread", "painted the door", "lost the key", "read a book"]
TIMES = ["in the morning", "after dinner", "on Monday", "last summer", "before the storm", "during the night"]
HEADER = ["Minutes", "Seconds", "WER", "Peak MiB", "MiB of the samples", "Peak MiB of stock's features alone"]


def record(path, minutes):
    """Returns the transcript."""
    rng = random.Random(0)
    sentences = []
    with wave.open(str(path), "wb") as recording:
        recording.setparams((1, 2, ESPEAK_RATE, 0, "NONE", ""))
        while recording.tell() < 60 * minutes * ESPEAK_RATE:
            sentences.append(" ".join(map(rng.choice, (PEOPLE, DEEDS, TIMES))) + ".")
            spoken = subprocess.check_output(["espeak-ng", "--stdout", "-s", "140", sentences[-1]])
            with wave.open(io.BytesIO(spoken)) as sound:
                recording.writeframes(sound.readframes(sound.getnframes()))
            # A second's pause.
            recording.writeframes(bytes(2 * ESPEAK_RATE))
    return " ".join(sentences)


def transcribe(model, path, warm_up, transcript):
    predictor = s2strain.Predictor.from_pretrained(model, language="en")
    predictor(warm_up)
    text, seconds, peak = common.measure(predictor, path)
    metrics = s2strain.TextMetrics("wer", normalize=predictor.tokenizer.basic_normalize)
    return seconds, metrics.score([text], [transcript])["wer"], peak


def stock_features(model, path):
    """The MiB of the samples, and the peak beyond them."""
    extractor = hf.AutoFeatureExtractor.from_pretrained(model)
    samples = Clip(str(path)).samples(RATE)
    common.reset_resident_peak()
    before = common.status("VmRSS")
    extractor(samples, sampling_rate=RATE, truncation=False, return_tensors="pt")
    return samples.nbytes / 2**20, (common.status("VmHWM") - before) / 2**20


def in_new_process(work, *args):
    """Allocators keep what an earlier run freed."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(work, *args).result()


def main():
    parser = common.make_parser(__doc__)
    parser.add_argument("--model", default="openai/whisper-tiny", help="a Whisper's name or folder")
    parser.add_argument("--minutes", type=float, nargs="+", default=[2, 60], help="the recordings' lengths")
    options = parser.parse_args()
    common.describe_machine()
    print(common.table(HEADER, []))
    with tempfile.TemporaryDirectory() as folder:
        warm_up = Path(folder, "short.wav")
        path = Path(folder, "long.wav")
        record(warm_up, 0.1)
        for minutes in options.minutes:
            transcript = record(path, minutes)
            seconds, wer, peak = in_new_process(transcribe, options.model, path, warm_up, transcript)
            samples, stock = in_new_process(stock_features, options.model, path)
            print(
                f"| {minutes:g} | {seconds:.0f} | {wer:.1f} | {peak:,.0f} | {samples:,.0f} | {stock:,.0f} |", flush=True
            )


if __name__ == "__main__":
    main()
