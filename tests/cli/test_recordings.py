"""Segments, long recordings, marks of time, silence, and corpora as they are downloaded."""

import json
import shutil
from pathlib import Path

import jobs
import numpy as np
import project
import pytest
import spellers
import torch
import toys
import transformers as hf
from project import lines, read, s2strain
from pytest import approx

from s2strain import Predictor, SpeechCollator, TextMetrics, compare_systems, export_model, prepare_data, run_job
from s2strain.errors import InputError
from s2strain.reporting.subtitles import subtitles
from s2strain.transcripts import Segment

av = pytest.importorskip("av")
jiwer = pytest.importorskip("jiwer")
soundfile = pytest.importorskip("soundfile")
KEYS = {"model_name_or_path": "base", "output_dir": "out", "cache_dir": "cache", "use_cpu": True}
# Four parts of one file, of which the third is silent. The model hears one second.
MANIFEST = [
    {"audio_filepath": "talk.flac", "offset": 0.8 * number, "duration": 0.8, "text": text}
    for number, text in enumerate(
        ["<|0.00|> a <b><|0.30|><|0.40|> c d<|0.70|>", "<|0.20|>e & f<|0.60|>", "", "<|0.00|> g h<|0.80|>"]
    )
]
TEXTS = ["a <b> c d", "e & f", "", "g h"]
SEGMENTS = [[(0, 0.3, "a <b>"), (0.4, 0.7, "c d")], [(1, 1.4, "e & f")], [], [(2.4, 3.2, "g h")]]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(tmp_path_factory.mktemp("recordings"))
        spellers.save_whisper(width=32)
        config = hf.GenerationConfig.from_pretrained("base")
        vars(config).update(max_initial_timestamp_index=5, return_timestamps=False)
        # So that the untrained model writes text that can be compared.
        config.suppress_tokens += [number for number, byte in enumerate(jobs.BYTES) if not byte.isascii()]
        config.save_pretrained("base")
        parts = [jobs.sound(4 * number, seconds=0.8) * (number != 2) for number in range(4)]
        jobs.write_clip("talk.flac", np.concatenate(parts))
        jobs.write_clip("shorter.flac", np.concatenate(parts[::-3]))
        jobs.write_clip("clip.flac", parts[1])
        project.write_rows("talk.jsonl", MANIFEST)
        return Path.cwd()


@pytest.fixture(autouse=True)
def base(made, work_in_tmp_path):
    shutil.copytree(made, ".", dirs_exist_ok=True)


def load(folder="base"):
    return hf.AutoModelForSpeechSeq2Seq.from_pretrained(folder), hf.AutoProcessor.from_pretrained(folder)


def prepared(rows, split="train", **keys):
    return prepare_data(rows, *load(), split=split, cache_dir="cache", **{"language": "en", **keys})


def spelt(labels):
    return "".join(load()[1].tokenizer.convert_ids_to_tokens(labels)).replace("Ġ", " ")


def cues(path):
    """As FFmpeg reads them for a player: the times, and the text with any styles that it has found."""
    with av.open(path) as file:
        stream = file.streams.subtitles[0]
        packets = [packet for packet in file.demux(stream) if packet.size]
        texts = [next(iter(own)) if hasattr(own, "rects") else own for each in packets for own in each.decode()]
        return [
            (packet.pts / 1000, (packet.pts + packet.duration) / 1000, text.ass.decode().split(",", 8)[-1])
            for packet, text in zip(packets, texts, strict=True)
        ]


def visible(found):
    return [(start, end, text.replace("\u2060", "")) for start, end, text in found]


def test_segments_with_marks_and_silence_are_learnt_by_heart_and_come_back(said):
    files = dict.fromkeys(("train_file", "validation_file", "test_file"), "talk.jsonl")
    schedule = {"max_steps": 110, "eval_steps": 110, "save_steps": 100, "learning_rate": 8e-3, "adam_beta2": 0.9}
    config = {**KEYS, **files, **schedule, "language": "en", "warmup_steps": 10}
    with project.watching(kill_at=102):
        run_job(config)
    scores = run_job(config).scores
    assert said("Resuming") and not said("A perfect model") and not said("no reference")
    assert (scores["eval_wer"], scores["test_cer"], scores["eval_rows"]) == (0, 0, 4)
    assert lines("out/generated_predictions.txt") == TEXTS

    s2strain("predict out talk.jsonl --return_timestamps --output timed.jsonl")
    rows = list(map(json.loads, lines("timed.jsonl")))
    assert [[tuple(segment.values()) for segment in row["segments"]] for row in rows] == SEGMENTS
    assert (rows[1]["source"], list(rows[1]["segments"][0])) == ("talk.flac#t=0.8,1.6", ["start", "end", "text"])
    predictor = Predictor.from_pretrained("out")
    assert predictor(MANIFEST) == TEXTS
    assert predictor("clip.flac", return_timestamps=True) == "<|0.20|> e & f<|0.60|>"
    for name in ("talk.srt", "talk.vtt"):
        predictor.predict_file("talk.jsonl", name)
        assert visible(cues(name)) == [segment for row in SEGMENTS for segment in row]

    s2strain("predict out talk.jsonl --return_timestamps --output timed.txt")
    Path("noisy.txt").write_text("a <b> c d\ne & f\nthank you\ng h\n")
    Path("references.txt").write_text("".join(row["text"] + "\n" for row in MANIFEST))
    for references in (None, "talk.jsonl", "references.txt"):
        compared = compare_systems(["out", "timed.jsonl", "timed.txt", "noisy.txt"], references).scores
        assert [own["wer"].score for own in compared.values()] == approx([0, 0, 0, 100 * 2 / 9])

    assert export_model("out", "plain", average="last:1").scores == {"wer": 0, "cer": 0}
    net, processor = load("plain")
    ids = net.generate(**jobs.plain_features(processor, "clip.flac"))
    assert spelt(ids[0].tolist()) == "<|0.20|> e & f<|0.60|>"


@pytest.mark.parametrize(
    ("times", "transcript", "labels"),
    [
        ({}, "<|0.10|> a<|0.30|><|0.30|> b<|0.50|>", "<|0.10|> a<|0.30|><|0.30|> b<|0.50|>"),
        ({}, "a <|0.311|>b", "<|0.00|> a<|0.32|><|0.32|> b<|0.80|>"),
        ({}, "<|0.20|>a<|0.20|> <|0.50|>", "<|0.20|> a<|0.22|><|0.50|>"),
        ({}, "<|startoftranscript|><|en|><|transcribe|><|0.00|> a<|0.30|><|endoftext|>", "<|0.00|> a<|0.30|>"),
        ({"start": 2, "end": 3}, "<|2.10|> a<|2.90|>", "<|0.10|> a<|0.90|>"),
        ({}, "<|0.00|><|0.80|>", "<|0.00|>"),
        ({}, " ", "<|notimestamps|>"),
        ({}, "<|notimestamps|>a", "<|notimestamps|> a"),
    ],
)
def test_labels_have_the_form_in_which_whisper_writes(times, transcript, labels):
    (row,) = prepared([{"audio": "talk.flac" if times else "clip.flac", "text": transcript, **times}])
    assert spelt(row["labels"]) == f"<|en|><|transcribe|>{labels}<|endoftext|>"


@pytest.mark.parametrize(
    ("transcript", "cause"),
    [("<|0.5|>a<|0.2|>", "go back"), ("<|0|>a<|7.5|>", "end at 1 sec"), ("<|0|>a<|0.9|>", "lasts 0.3 sec")],
)
def test_marks_that_whisper_cannot_write_are_refused(transcript, cause):
    with pytest.raises(InputError, match=f"row 1: .*{cause}"):
        prepared([{"audio": "clip.flac", "text": transcript, "start": 0, "end": 0.3}])


def test_marks_that_fit_either_way_count_as_the_others_do():
    either = {"audio": "talk.flac", "start": 0.2, "end": 1.0, "text": "<|0.30|> a<|0.60|>"}
    of_file = {"audio": "talk.flac", "start": 2, "end": 3, "text": "<|2.10|> a<|2.90|>"}
    assert "<|0.30|> a<|0.60|>" in spelt(prepared([either])[0]["labels"])
    assert "<|0.10|> a<|0.40|>" in spelt(prepared([either, of_file])[0]["labels"])


def test_predictions_never_replace_a_recording():
    shutil.copy("clip.flac", "bare")
    project.write_rows("clips.jsonl", [{"audio": "bare"}])
    predictor = Predictor.from_pretrained("base")
    for output in ("bare", "talk.flac"):
        before = Path(output).read_bytes()
        with pytest.raises(InputError, match="Name another file"):
            predictor.predict_file("clips.jsonl", output)
        assert Path(output).read_bytes() == before


def test_a_test_row_without_a_transcript_gives_no_loss():
    rows = [{"audio": "clip.flac", "text": text} for text in ("a b", None)]
    losses = []
    for count in (1, 2):
        project.write_rows("test.jsonl", rows[:count])
        losses.append(run_job(KEYS, test_file="test.jsonl", language="en").scores["test_loss"])
    assert losses[1] == approx(losses[0])


def test_marks_are_no_words_and_silence_is_scored():
    references = ["<|0.00|> a b<|1.00|><|1.00|>c<|2.00|>", "<|nospeech|>", "<|0.00|>你<|1.00|><|1.00|>好<|2.00|>", ""]
    texts = ["a b c", "thank you", "你好", "unscored"]
    scores = TextMetrics("wer", "cer").score(texts, references)
    plain = ["a b c", "", "你好"], texts[:3]
    assert scores == approx({"wer": 100 * jiwer.wer(*plain), "cer": 100 * jiwer.cer(*plain), "unscored_rows": 1})
    perfect = TextMetrics("bleu", "chrf", "rouge").score(["a b c d", ""], ["a b c d", "<|nospeech|>"])
    assert list(perfect.values()) == approx([100] * 6)
    assert TextMetrics("wer").score(["a b"], ["<|nospeech|>"]) == {"wer": 100 * jiwer.wer("", "a b")}


def test_a_script_learns_silence_without_marks(said):
    net, processor = load()
    rows = [{"audio": "talk.flac", "start": 1.6, "end": 2.4, "text": ""}, {"audio": "clip.flac", "text": "a"}]
    rows.append({"audio": "clip.flac", "text": None})
    train, dev = (prepared(rows, split) for split in ("train", "validation"))
    assert said("1 with an empty transcript") and said("1 skipped for an empty target") and not said("A perfect")
    options = {"max_steps": 25, "learning_rate": 8e-3, "optim": "adamw_torch", "predict_with_generate": True}
    own = {"processing_class": processor, "data_collator": None, "compute_metrics": TextMetrics("wer")}
    run = toys.trainer(net, train, **own, **options)
    run.train()
    assert run.evaluate(dev)["eval_wer"] == run.evaluate(dev.select([0]))["eval_wer"] == 0
    assert Predictor(net, processor)(rows[0]) == ""
    prepared(rows[:1])
    assert said("most transcripts are empty")


def by_stock(net, processor, name, **options):
    samples = soundfile.read(name, dtype="float32")[0]
    inputs = processor(samples, sampling_rate=16000, truncation=False, return_tensors="pt")
    is_long = len(samples) > 16000
    return net.generate(**inputs, **{"return_timestamps": is_long, "return_segments": True, **options})


def text_by_stock(net, processor, name, **options):
    ids = by_stock(net, processor, name, **options)["sequences"][0]
    return processor.decode(ids, skip_special_tokens=True).strip()


LONG = [("talk.flac", "x " * 70 + "<|40.00|>", "en"), ("clip.flac", "a", "en"), ("shorter.flac", "b c", "en")]
LONG.append(("shorter.flac", "d", "fr"))


@pytest.mark.parametrize("options", [{}, {"num_beams": 2, "fast_decoding": False}])
def test_long_recordings_give_what_stock_gives(options):
    net, processor = load()
    # So that what it writes depends on every part of the sound.
    torch.manual_seed(0)
    for weight in net.parameters():
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=0.5)
    # Stock's loop never ends if a random model writes <|0.00|> twice in a row.
    net.generation_config.suppress_tokens.append(net.generation_config.no_timestamps_token_id + 1)
    predictor = Predictor(net, processor, max_new_tokens=9, **options)
    options = {"max_new_tokens": 9, "num_beams": options.get("num_beams", 1)}
    rows = [{"audio": name, "language": language} for name, _, language in LONG]
    expected = [text_by_stock(net, processor, name, language=language, **options) for name, _, language in LONG]
    assert predictor(rows) == expected and len(set(expected)) == 4
    (found,) = predictor.stream([soundfile.read("talk.flac")[0]], return_timestamps=True)
    (segments,) = by_stock(net, processor, "talk.flac", task="transcribe", **options)["segments"]
    spoken = [own for own in segments if processor.decode(own["tokens"], skip_special_tokens=True).strip()]
    assert [own.end for own in found.segments] == approx([min(float(own["end"]), 3.2) for own in spoken])
    assert found.segments[-1].end > 2


def test_long_recordings_are_scored_by_a_job_and_an_export(said):
    jobs.write_table("long.csv", LONG)
    files = dict.fromkeys(("train_file", "validation_file", "test_file"), "long.csv")
    scores = run_job({**KEYS, **files, "max_steps": 1, "max_target_length": 9}).scores
    net, processor = load("out")
    expected = [text_by_stock(net, processor, name, language=language) for name, _, language in LONG]
    cer = 100 * jiwer.cer([("x " * 70).strip(), "a", "b c", "d"], expected)
    assert lines("out/generated_predictions.txt") == [" ".join(text.splitlines()) for text in expected]
    assert scores["eval_cer"] == scores["test_cer"] == approx(cer) and not said("A perfect model")
    (short,) = prepared("long.csv")
    loss = net(**jobs.plain_features(processor, "clip.flac"), labels=torch.tensor([short["labels"]])).loss
    assert scores["eval_loss"] == approx(loss.item(), rel=1e-4)
    assert export_model("out", "plain", average="last:1").scores["cer"] == approx(cer)
    printed = []
    exec(jobs.snippet_of("plain").replace("clip.wav", "talk.flac"), {"print": printed.append})
    assert printed == [text_by_stock(net, processor, "talk.flac")]


def test_a_scripts_own_metric_gets_all_labels_of_a_long_recording():
    net, processor = load()
    jobs.write_table("long.csv", LONG[:2])
    rows = prepared("long.csv", "validation")
    run = toys.trainer(net, rows, processing_class=processor, data_collator=None, predict_with_generate=True)
    output = run.predict(rows, max_new_tokens=5)
    labels = processor.batch_decode(np.where(output.label_ids < 0, 256, output.label_ids), skip_special_tokens=True)
    assert labels == [" x" * 70, " a"]
    run.args.predict_with_generate = False
    assert run.evaluate(rows)["eval_loss"] == approx(output.metrics["test_loss"])
    assert "eval_loss" not in run.evaluate(rows.select([0]))


def test_each_segment_has_its_own_features():
    _, processor = load()
    samples = soundfile.read("talk.flac", dtype="float32")[0].reshape(4, -1)
    expected = processor(list(samples), sampling_rate=16000, return_tensors="pt").input_features
    assert torch.equal(SpeechCollator(processor)(list(prepared("talk.jsonl")))["input_features"], expected)


def test_subtitles_keep_text_as_text():
    texts = ["<i>a</i> &amp; {\\an8}b", "1 --> 2 < 3", "two\n\nlines\x1b"]
    segments = [Segment(3599.9996 + number, 3601.5 + number, text) for number, text in enumerate(texts)]
    for suffix in (".srt", ".vtt"):
        Path(f"a{suffix}").write_text("".join(subtitles(segments[::-1], suffix)))
        found = visible(cues(f"a{suffix}"))
        assert [cue[:2] for cue in found] == [(3600, 3601.5), (3601, 3602.5), (3602, 3603.5)]
        # FFmpeg escapes the braces that are text.
        shown = [text.replace("\\{{}", "{").replace("\\{", "{").replace("\\}", "}") for *_, text in found]
        assert shown == [*texts[:2], "two  lines\\x1b"]


def test_subtitles_that_cannot_be_made_are_refused():
    predictor = Predictor(*load())
    with pytest.raises(InputError, match="for one recording"):
        predictor.predict_file("*.flac", "all.srt")
    with pytest.raises(InputError, match=r"written as \.srt or \.vtt"):
        predictor.predict_file("clip.flac", "clip.ass")
    with pytest.raises(InputError, match="true or false"):
        predictor("clip.flac", return_timestamps="word")
    with pytest.raises(InputError, match="are for Whisper"):
        Predictor(toys.model(layers=1), toys.tokenizer()).predict_file("talk.jsonl", "a.vtt", source_column="text")
    assert not [*Path().glob("*.srt"), *Path().glob("*.vtt")]


def common_voice(locale, sentences):
    folder = Path("cv-corpus", locale)
    jobs.write_clip(folder / "clips/common_voice_1.mp3", jobs.sound(0, 32000), 32000)
    header = "client_id\tpath\tsentence_id\tsentence\tup_votes\tdown_votes\tage\tgender\taccents\tlocale\tsegment\n"
    for split, own in (("train", sentences), ("dev", sentences[:1]), ("test", sentences[:2]), ("other", ["no"])):
        rows = (f"c1\tcommon_voice_1.mp3\ts1\t{sentence}\t2\t0\t\t\t\t{locale}\t\n" for sentence in own)
        (folder / f"{split}.tsv").write_text(header + "".join(rows))
    return folder


def test_common_voice_as_it_is_downloaded():
    # A quotation that goes on over two sentences.
    sentences = ["Oui.", '"Viens.', 'Vite."', "Non."]
    folder = common_voice("fr", sentences)
    rows = prepared(folder / "train.tsv", language=None)
    labels = [f"<|fr|><|transcribe|><|notimestamps|> {text}<|endoftext|>" for text in sentences]
    assert list(map(spelt, rows["labels"])) == labels
    config = {**KEYS, "dataset_name": "cv-corpus", "max_steps": 1, "max_target_length": 16}
    scores = run_job(config).scores
    assert (scores["eval_rows"], scores["test_rows"]) == (1, 2)
    s2strain(f"predict out {folder}/test.tsv --output new.txt")
    assert lines("new.txt") == lines("out/generated_predictions.txt")
    common_voice("gsw", sentences)
    with pytest.raises(InputError, match=r"languages fr, gsw\. Name one with dataset_config_name"):
        run_job(config, output_dir="two")
    with pytest.raises(InputError, match=r"line 2: Whisper has no language 'gsw'\. Borrow .* set `language: en`"):
        run_job(config, output_dir="two", dataset_config_name="gsw")
    assert spelt(prepared("cv-corpus/gsw/train.tsv", language="en")[0]["labels"]).startswith("<|en|>")


@pytest.mark.parametrize(
    ("name", "lender"),
    [("rw", "sw"), ("Kinyarwanda", "sw"), ("fy-NL", "nl"), ("myv", "ru"), ("luo", "sw"), ("xx", "en")],
)
def test_a_language_that_whisper_lacks_is_told_whose_token_to_borrow(name, lender):
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    from s2strain.models.whisper_prompt import WhisperPrompt

    prompt = WhisperPrompt({f"<|{code}|>": 0 for code in LANGUAGES}, {"transcribe": 0}, 0)
    with pytest.raises(InputError, match=f"such as {LANGUAGES[lender].title()}: set `language: {lender}`"):
        prompt.options(name, None)
    codes = {"nb-NO": "no", "nn-NO": "nn", "jv": "jw", "deu": "de", "zh-HK": "zh", "sv-SE": "sv", "tgl": "tl"}
    assert {own: prompt.options(own, None)["language"] for own in codes} == codes


def test_ljspeech_as_it_is_downloaded():
    texts = ['"Printing," he said', "in 1455, a Bible", 'the "end']
    for number in range(3):
        jobs.write_clip(f"LJSpeech-1.1/wavs/LJ001-000{number}.wav", jobs.sound(number, 22050), 22050)
    rows = (f"LJ001-000{number}|{text.upper()}|{text}\n" for number, text in enumerate(texts))
    Path("LJSpeech-1.1/metadata.csv").write_text("".join(rows))
    columns = {"source_column": 0, "target_column": 2}
    rows = prepared("LJSpeech-1.1/metadata.csv", "validation", **columns)
    assert [own[0] for own in rows["references"]] == texts and rows[2]["path"].endswith("wavs/LJ001-0002.wav")
    keys = {"dataset_name": "LJSpeech-1.1", "validation_size": 1, "max_steps": 1, "predict_with_generate": False}
    assert run_job({**KEYS, **columns, **keys, "language": "en"}).scores["eval_rows"] == 1
    s2strain("predict out LJSpeech-1.1/metadata.csv --source_column 0 --max_new_tokens 2 --output new.jsonl")
    assert [json.loads(line)["source"] for line in lines("new.jsonl")] == [f"LJ001-000{number}" for number in range(3)]
    assert read("out/s2strain_run.json")["takes_audio"]


def test_a_run_of_the_last_release_resumes_with_the_rows_that_it_began_with(said):
    shutil.copytree(toys.ROOT / "tests/stored/0.2.0-speech", ".", dirs_exist_ok=True)
    assert list(project.train("--output_dir killed", config="speech.yaml")) == [3, 4, 5, 6] and not said("again")
    for key in ("loss", "eval_loss", "tokens_seen", "eval_rows"):
        ours, theirs = ([line[key] for line in project.history(run) if key in line] for run in ("killed", "whole"))
        assert theirs and ours == approx(theirs, rel=1e-3)


def test_a_pointer_in_place_of_a_clip_is_named_by_each_command():
    Path("talk.flac").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n")
    cause = r"talk\.flac is a Git LFS pointer"
    with pytest.raises(InputError, match=cause):
        run_job({**KEYS, "train_file": "talk.jsonl", "language": "en"})
    with pytest.raises(InputError, match=cause):
        Predictor(*load())("talk.flac")
    for name in ("talk.flac", "talk.jsonl"):
        with pytest.raises(SystemExit, match=cause):
            s2strain(f"predict base {name}")
