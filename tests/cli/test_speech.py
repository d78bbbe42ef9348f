import shutil
from pathlib import Path

import jobs
import project
import pytest
import torch
import transformers as hf
from jobs import CLIPS, plain_transcripts, sound, write_clip, write_table
from project import history, lines, read, s2strain, train
from pytest import approx

from s2strain import Predictor, compare_systems, export_model
from s2strain.config.job import JobConfig
from s2strain.metrics.from_config import ConfigMetrics


def metrics_of(values):
    config = JobConfig.parse(values)
    return ConfigMetrics(config.scoring, config.corpora("test")[""], Path("out"))


jiwer, soundfile = pytest.importorskip("jiwer"), pytest.importorskip("soundfile")
PATHS = [f"data/{clip[0]}" for clip in CLIPS]
ROWS = [(name, text, language) for name, _, _, text, language in CLIPS]


@pytest.fixture(autouse=True)
def speech(work_in_tmp_path):
    jobs.create_speech()


def test_the_loss_is_that_of_whispers_own_labels():
    train("--max_steps 1 --gradient_accumulation_steps 2 --dropout 0", config="speech.yaml")
    net, processor = (cls.from_pretrained("listener") for cls in (hf.AutoModelForSpeechSeq2Seq, hf.AutoProcessor))
    total = count = 0
    for path, (_, text, language) in zip(PATHS, ROWS, strict=True):
        spelt = f"<|{language[:2].lower()}|><|transcribe|><|notimestamps|> {text}<|endoftext|>"
        labels = torch.tensor([processor.tokenizer.encode(spelt, add_special_tokens=False)])
        total += net(**jobs.plain_features(processor, path), labels=labels).loss.item() * labels.numel()
        count += labels.numel()
    assert history()[0]["loss"] == approx(total / count, rel=1e-5)


@pytest.mark.parametrize("flags", ["--lora_r 2", "--student_decoder_layers 1 --teacher listener"])
def test_a_run_resumes_predicts_and_exports(flags, capsys):
    whole = train(f"{flags} --output_dir whole", config="speech.yaml")
    train(flags, kill_at=4, config="speech.yaml")
    assert train(flags, config="speech.yaml") == {step: whole[step] for step in (3, 4)}
    exported, scores = export_model("out", "published", average="best:1"), read("out/eval_results.json")
    right = plain_transcripts("published")
    assert lines("out/generated_predictions.txt") == right != plain_transcripts("published", language="en")
    assert scores["eval_cer"] == approx(100 * jiwer.cer([row[1] for row in ROWS], right)) == exported.scores["cer"]
    s2strain("predict out data/clips.csv --output new.txt")
    assert lines("new.txt") == right
    s2strain("predict out data/clips/* --language fr --task translate --output new.txt")
    assert lines("new.txt") == plain_transcripts("published", language="fr", task="translate")
    predictor, samples = Predictor.from_pretrained("published", language="en"), soundfile.read(PATHS[0])[0]
    forms = [PATHS[0], Path(PATHS[0]).read_bytes(), samples, {"array": samples, "sampling_rate": 16000}]
    assert predictor(forms) == list(map(predictor, forms)) == right[:1] * 4
    assert predictor(PATHS[1], language="French") == right[1]
    capsys.readouterr()
    exec(jobs.snippet_of("published").replace("clip.wav", PATHS[1]), {})
    assert capsys.readouterr().out.strip() == Predictor.from_pretrained("published")(PATHS[1])


def test_training_counts_and_skips_long_clips_and_transcripts(said):
    write_clip("data/long.wav", sound(1, seconds=1.01))
    write_table("data/clips.csv", [ROWS[0], ("long.wav", "a b", "en"), (ROWS[1][0], "d" * 30, "en"), *ROWS[1:]])
    train("--max_steps 1 --do_eval false --do_predict false", config="speech.yaml")
    assert "6 rows; 1 clip(s) skipped for being over 1 seconds; 1 skipped for a transcript over 19" in said("rows;")[0]


def test_an_audio_column_and_moved_files_are_the_same_rows():
    import datasets
    import pyarrow as pa
    import pyarrow.parquet as pq

    train("--max_steps 1", config="speech.yaml")
    cells = [{"bytes": Path(path).read_bytes(), "path": None} for path in PATHS]
    table = pa.table({"audio": cells, "text": [row[1] for row in ROWS], "language": [row[2] for row in ROWS]})
    features = datasets.Features({**datasets.Features.from_arrow_schema(table.schema), "audio": datasets.Audio()})
    Path("set").mkdir()
    pq.write_table(table.cast(features.arrow_schema), "set/train.parquet")
    Path("data/clips").rename("elsewhere")
    project.write_rows("moved.jsonl", ({"f": Path(a).name, "t": b, "l": c} for a, b, c in ROWS))
    named = "--audio_folder elsewhere --audio_column f --transcript_column t --language_column l"
    Path("folder").mkdir()
    shutil.copytree("elsewhere", "folder/train/clips")
    write_table("folder/train/metadata.csv", ROWS, ("file_name", "transcription", "language"))
    only = "--max_steps 1 --do_eval false --do_predict false --eval_strategy no --train_file"
    for flags in ("set/train.parquet", "null --dataset_name set", "null --dataset_name folder", f"moved.jsonl {named}"):
        assert not train(f"{only} {flags}", config="speech.yaml")


@pytest.mark.parametrize(
    ("number", "kept", "cause"),
    [
        (0, None, "no audio file"),
        (0, 0, "damaged"),
        (0, 0.5, "cut short"),
        (1, 0.5, "cannot read"),
        (2, 0.6, "cut short"),
    ],
)
def test_a_file_that_breaks_is_named_with_its_row_although_the_rows_are_cached(number, kept, cause):
    train(kill_at=1, config="speech.yaml")
    content = (path := Path(PATHS[number])).read_bytes()
    path.unlink() if kept is None else path.write_bytes(content[: int(len(content) * kept)])
    with pytest.raises(SystemExit, match=rf"clips.csv, line {number + 2}: .*{cause}") as refusal:
        s2strain("train speech.yaml")
    assert path.name in str(refusal.value)


@pytest.mark.parametrize(
    ("language", "flags", "cause"),
    [
        ("", "", "line 2: this Whisper is multilingual"),
        ("frensh", "", "line 2: Whisper has no language 'frensh'. Did you mean 'french'"),
        ("en", "--language xx", "no language 'xx'"),
        ("en", "--task sing", "transcribe or translate"),
        ("en", "--language_column locale", "no column 'locale'"),
        ("en", "--source_prefix say", "source_prefix is for text"),
    ],
)
def test_a_mistake_is_named(language, flags, cause):
    write_table("data/clips.csv", [(*ROWS[0][:2], language)])
    with pytest.raises(SystemExit, match=cause):
        s2strain(f"train speech.yaml {flags}")


def test_whispers_normaliser_follows_the_language_and_is_kept_with_the_run():
    train("--max_steps 1 --language en --whisper_normalizer", config="speech.yaml")
    config = read("out/s2strain_run.json")["config"]
    assert "normalize:whisper-english" in read("out/eval_results.json")["eval_scoring"]["signatures"]["wer"]
    config["metrics"] = ["wer"]
    texts = ["Twenty colour, TVs!"], ["20 color tvs"]
    assert metrics_of(config).score(*texts)["wer"] == 0
    assert metrics_of({**config, "language": "fr"}).score(*texts)["wer"] == approx(200 / 3)


def test_one_run_counts_all_bad_clips():
    Path(PATHS[0]).write_bytes(Path(PATHS[0]).read_bytes()[:999])
    write_table("data/clips.csv", [*ROWS, *((f"gone{number}.wav", "a", "en") for number in range(6))])
    with pytest.raises(
        SystemExit, match=r"7 rows cannot be used, among them: .*0.wav: the file is cut short.*gone0.*gone3"
    ):
        s2strain("train speech.yaml")


def test_a_model_that_was_only_scored_is_compared_by_its_own_metrics_and_limit(caplog, monkeypatch):
    monkeypatch.setattr(hf.logging.get_logger(), "propagate", True)
    s2strain("train speech.yaml --do_train false --max_target_length 9 --metrics cer --whisper_normalizer")
    texts, tested = lines("out/generated_predictions.txt"), read("out/test_results.json")
    assert max(map(len, texts)) == tested["test_scoring"]["generation"]["max_new_tokens"] == 9
    scores = compare_systems(["out"], "data/clips.csv").scores["out"]
    assert list(scores) == ["cer"] and scores["cer"].score == approx(tested["test_cer"])
    (scores,) = compare_systems(["out/generated_predictions.txt"], "data/clips.csv").scores.values()
    assert list(scores) == ["wer", "cer"]
    Predictor.from_pretrained("listener", max_new_tokens=3)(PATHS)
    assert not [record.getMessage() for record in caplog.records if record.name.startswith("transformers.gen")]
