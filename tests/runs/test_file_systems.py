"""Where stock runs, we run; and other people's files stay as they are."""

import errno
import fcntl
import io
import os
import resource
import shutil
import signal
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import project
import pytest
import toys
import transformers as hf
from project import files, s2strain, saved, train

SHORT = "--max_steps 4 --eval_steps 2 --save_steps 2"
SWEEP = "sweep config.yaml --max_steps 4 --predict_with_generate false --sweep_trials"


@pytest.fixture(autouse=True)
def create(work_in_tmp_path):
    project.create()


def failing(number):
    def call(*args, **kwargs):
        raise OSError(number, os.strerror(number))

    return call


FAULTS = {
    **{f"flock {name}": [(fcntl, "flock", getattr(errno, name))] for name in ("ENOLCK", "EOPNOTSUPP", "ENOSYS")},
    "no modes, syncs or links": [
        *((os, name, errno.EPERM) for name in ("chmod", "fchmod", "chown", "utime", "link", "symlink")),
        (os, "fsync", errno.EINVAL),
    ],
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_run_is_killed_resumed_made_longer_and_exported(fault, monkeypatch, said):
    whole = train(f"{SHORT} --output_dir whole --cache_dir other")
    for owner, name, number in FAULTS[fault]:
        monkeypatch.setattr(owner, name, failing(number))
    train(SHORT, kill_at=4)
    # As another host's job leaves them when it is killed.
    for lock in (Path("out/_lock"), *(path.with_suffix(".lock") for path in Path("cache").rglob("*.arrow"))):
        lock.write_text("1\nanother-host\n")
    next(Path("cache").rglob("*.arrow")).unlink()
    assert train(SHORT) == {3: whole[3], 4: whole[4]}
    assert list(train(f"{SHORT} --max_steps 6 --output_dir branch --resume_from_checkpoint out/checkpoint-4")) == [5, 6]
    assert list(train(f"{SHORT} --max_steps 5")) == [5] and saved("out/earlier-runs/1") == saved("whole")
    for _ in range(2):
        s2strain("export out published --overwrite")
        s2strain("predict published dev.jsonl --output new.txt")
    s2strain(f"{SWEEP} 1 --output_dir study")
    assert saved("published") == saved() and len(project.lines("new.txt")) == 6
    assert bool(said("has no locks")) == fault.startswith("flock")


def test_a_sync_that_really_fails_is_no_checkpoint(monkeypatch):
    monkeypatch.setattr(os, "fsync", failing(errno.EIO))
    with pytest.raises(SystemExit, match=r"Could not write out/checkpoint-2: .*Input/output error"):
        train(SHORT)
    assert not project.all_weights()


_read_only = []


def _refuse_writes(event, arguments):
    if _read_only and event in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir"):
        path = Path(os.fsdecode(arguments[0])).absolute() if not isinstance(arguments[0], int) else Path("/")
        writes = (
            arguments[2] & (os.O_WRONLY | os.O_RDWR) if event == "open" else event != "os.mkdir" or not path.exists()
        )
        if writes and path.is_relative_to(_read_only[0]):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))


@contextmanager
def read_only(folder, hooked=[]):  # noqa: B006
    """Modes do not stop root, so each call that would write is refused."""
    if not hooked:
        hooked.append(sys.addaudithook(_refuse_writes))
    _read_only.append(Path(folder).absolute())
    try:
        yield
    finally:
        _read_only.clear()


def test_a_read_only_run_is_evaluated_and_used(said):
    train(SHORT)
    options = {"predict_with_generate": True, "generation_max_length": 5, "save_predictions": True}
    with read_only("out"):
        run = toys.trainer(project.load(), report_to="tensorboard" if hf.is_tensorboard_available() else [], **options)
        assert run.evaluate(project.DEV)["eval_loss"] == pytest.approx(project.loss_of("out"))
        assert len(run.predict(project.DEV).predictions) == 6 and len(said("not logged there")) == 1
        s2strain("export out published")
        with pytest.raises(SystemExit, match=r"Could not write in out: .*Read-only"):
            train(SHORT)


def test_a_read_only_cache_serves_what_it_has():
    first = train(SHORT)
    with read_only("cache"):
        assert train(f"{SHORT} --output_dir again") == first
        with pytest.raises(SystemExit, match=r"Read-only.*cache_dir names another folder"):
            train(f"{SHORT} --output_dir other --source_prefix w9")


def in_a_fork(command, prepare):
    """The command's message, or the signal that ended it."""
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            sys.stdout = sys.stderr = io.StringIO()
            prepare()
            s2strain(command)
        except BaseException as error:
            os.write(writer, f"{type(error).__name__}: {error}".encode())
        finally:
            os._exit(0)
    os.close(writer)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with open(reader) as pipe:
        return code or pipe.read()


def with_room_for(size):
    """The kernel then fails a write in any library, as a full disk does."""
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@pytest.mark.parametrize("size", [10, 5000])
def test_a_full_disk_gives_one_line_and_loses_nothing(size):
    pytest.importorskip("optuna")
    train(SHORT)
    s2strain("export model published")
    s2strain(f"{SWEEP} 1 --output_dir study")
    Path("new.txt").write_text("earlier")
    before = {name: data for name, data in files(".").items() if not name.startswith("study")}
    commands = ["export out published --overwrite", "export out other", f"{SWEEP} 2 --output_dir study"]
    for command in [*commands, "predict out dev.jsonl --output new.txt"][: 4 if size == 10 else 3]:
        message = in_a_fork(command, with_room_for(size))
        assert message.startswith("SystemExit: s2strain: Could not") and "\n" not in message, command
    assert {name: data for name, data in files(".").items() if not name.startswith("study")} == before
    s2strain(commands[-1])
    assert Path("study/trial-0/metrics.json").exists() and Path("study/trial-1/metrics.json").exists()


def dying_at_rename(count):
    def prepare():
        def hook(event, _, seen=[]):  # noqa: B006
            if event == "os.rename" and seen.append(event) is None and len(seen) == count:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(hook)

    return prepare


@pytest.mark.parametrize(("exists", "rename"), [(False, 2), (True, 1), (True, 2), (True, 6)])
def test_what_a_killed_command_left_goes_and_blocks_nothing(exists, rename):
    Path("place/published" if exists else "place").mkdir(parents=True)
    commands = {"export model place/published": rename, "predict model dev.jsonl --output place/new.txt": 1}
    for command, count in commands.items():
        assert in_a_fork(command, dying_at_rename(count)) == -signal.SIGKILL and any(Path("place").rglob(".*"))
        s2strain(command)
        assert not any(Path("place").rglob("[._]*"))
    assert saved("place/published") == saved("model")


def test_only_the_replaced_models_files_go():
    own = {"vocab.txt": b"mine", "vocab.json": b"{}", "merges.txt": b"too"}
    train(f"{SHORT} --lora_r 2")
    shutil.copytree("model", "foreign")
    Path("foreign/added_tokens.json").write_text("{}")
    s2strain("export model ours")
    for folder in ("foreign", "ours", "empty", "out"):
        Path(folder).mkdir(exist_ok=True)
        for name, data in own.items():
            Path(folder, name).write_bytes(data)
        if folder == "out":
            train(f"{SHORT} --resume_from_checkpoint false")
        else:
            s2strain(f"export out {folder} --overwrite")
        assert files(folder).items() >= own.items() and not Path(folder, "added_tokens.json").exists()
    Path("theirs").mkdir()
    Path("theirs/config.json").write_text("of something else")
    with pytest.raises(SystemExit, match=r"config\.json is no part of the model there"):
        s2strain("export out theirs --overwrite")
    assert files("theirs") == {"config.json": b"of something else"}


def test_a_file_that_is_replaced_keeps_its_mode():
    train(f"{SHORT} --test_file dev.jsonl")
    commands = {
        "predict out dev.jsonl --output new.txt": ["new.txt"],
        "compare out --json scores.json": ["scores.json"],
        "export out published --overwrite": ["published/model.safetensors", "published/README.md"],
    }
    for command, names in commands.items():
        s2strain(command)
        for name, mode in zip(names, (0o600, 0o640), strict=False):
            Path(name).chmod(mode)
        s2strain(command)
        assert [Path(name).stat().st_mode & 0o777 for name in names] == [0o600, 0o640][: len(names)]


def test_a_script_writes_nothing_where_another_job_trains(said):
    found = {}

    def other_script():
        before, run = files(), toys.trainer(predict_with_generate=True, generation_max_length=4, save_predictions=True)
        found["loss"] = run.evaluate(project.DEV)["eval_loss"]
        elsewhere = toys.trainer(output_dir="elsewhere")
        for write in (run.save_model, run.save_state, lambda: run.save_metrics("eval", {}), run.create_model_card):
            with pytest.raises(OSError, match="out is in use by another job"):
                write()
        with pytest.raises(OSError, match="out is in use by another job"):
            elsewhere.save_model("out")
        found["unchanged"] = files() == before

    class Intruder(hf.TrainerCallback):
        def on_save(self, *args, **kwargs):
            (thread := threading.Thread(target=other_script)).start()
            thread.join()

    toys.trainer(train=project.TRAIN, max_steps=1, save_strategy="steps", callbacks=[Intruder()]).train()
    assert found == {"loss": pytest.approx(toys.token_mean_loss(toys.model(), project.DEV).item()), "unchanged": True}
    assert said("not logged there")


def test_standard_output_may_be_ascii(monkeypatch):
    project.write_rows("dev.jsonl", [{"source": "w4 Grüße", "target": "w5 你好"}])
    monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), "ascii"))
    train(f"{SHORT} --output_dir lå --test_file dev.jsonl")
    for command in ("export lå pü", "compare lå", "predict lå dev.jsonl --jsonl"):
        s2strain(command)
    printed = stream.buffer.getvalue()
    assert rb"w4 Gr\xfc\xdfe" in printed and '"w4 Grüße"'.encode() in printed and stream.encoding == "ascii"


@pytest.mark.parametrize("name", ["what?", "100%25#[a]"])
def test_a_folder_may_have_any_name(name):
    pytest.importorskip("optuna")
    for trials in (1, 2):
        s2strain(f"{SWEEP} {trials} --output_dir {name}")
    assert {path.name for path in Path(name).iterdir()} == {"study.db", "best.yaml", "trial-0", "trial-1"}
    assert len(train(config=f"{name}/best.yaml")) == 4 and not train(config=f"{name}/best.yaml")


def test_a_config_json_of_the_users_is_not_lost():
    Path("out").mkdir()
    Path("out/config.json").write_text("mine")
    with pytest.raises(SystemExit, match=r"config\.json is no model's"):
        train(SHORT)
    toys.trainer().save_model()
    assert Path("out/earlier-runs/1/config.json").read_text() == "mine" and project.load().config.model_type == "t5"


def test_a_readme_beside_no_model_is_not_taken_for_a_card():
    Path("place").mkdir()
    Path("place/README.md").write_text("mine")
    with pytest.raises(SystemExit, match=r"README\.md is no part of the model there"):
        s2strain("export model place --overwrite")
    assert files("place") == {"README.md": b"mine"}


def test_a_study_asks_for_no_syncs_where_there_are_none(monkeypatch):
    study = pytest.importorskip("s2strain.jobs.study")

    def level(folder):
        Path(folder).mkdir()
        with study.storage(Path(folder), has_locks=True).engine.connect() as connection:
            return connection.exec_driver_sql("PRAGMA synchronous").scalar()

    assert level("plain") > 0
    monkeypatch.setattr(os, "fsync", failing(errno.EINVAL))
    assert level("mounted") == 0


def test_new_predictions_are_as_private_as_those_that_they_follow():
    train(f"{SHORT} --test_file dev.jsonl")
    Path("out/generated_predictions.txt").chmod(0o600)
    train(f"{SHORT} --test_file train.jsonl")
    assert len(project.lines("out/generated_predictions.txt")) == len(project.TRAIN)
    assert Path("out/generated_predictions.txt").stat().st_mode & 0o777 == 0o600
