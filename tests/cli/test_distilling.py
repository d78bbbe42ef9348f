import jobs
import project
import pytest
import toys
from project import TRAIN, history, lines, load, s2strain, saved, train

from s2strain import make_student

FLAGS = "--teacher model --student_decoder_layers 2 --max_steps 6 --eval_steps 3 --save_steps 3 --logging_steps 1"


@pytest.fixture(autouse=True)
def own_project(work_in_tmp_path):
    project.create()
    toys.model(layers=3).save_pretrained("model")


def test_a_config_makes_a_student_that_is_distilled_resumed_scored_and_exported():
    flags = f"{FLAGS} --per_device_train_batch_size 24 --test_file dev.jsonl"
    whole = train(f"{flags} --output_dir whole")
    terms = toys.distillation_terms(make_student(load("model"), decoder_layers=2), load("model"), TRAIN)
    first = history("whole")[0]
    assert [first["ce_loss"], first["kl_loss"]] == pytest.approx([term.item() for term in terms], rel=1e-3)
    train(flags, kill_at=5)
    toys.model(layers=3, seed=1).save_pretrained("copy")
    toys.tokenizer().save_pretrained("copy")
    train(f"{flags} --teacher copy --output_dir other", kill_at=5)
    toys.model(layers=3, seed=2).save_pretrained("copy")
    with pytest.raises(SystemExit, match="other weights in its teacher"):
        train(f"{flags} --teacher copy --output_dir other")
    assert train(flags) == {step: whole[step] for step in (4, 5, 6)} and saved() == saved("whole")
    assert not train(f"{flags} --teacher gone --do_train false")
    s2strain("export out small --average last:1")
    s2strain("predict out dev.jsonl --output new.txt")
    assert lines("new.txt") == lines("out/generated_predictions.txt")
    assert (load("small").config.num_layers, load("small").config.num_decoder_layers) == (3, 2)
    with pytest.raises(SystemExit, match="another student_decoder_layers"):
        train(f"{flags} --student_decoder_layers 1")
    with pytest.raises(SystemExit, match="The teacher lies in out"):
        train(f"{flags} --teacher out --resume_from_checkpoint false")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--teacher ./missing", "teacher: there is no folder"),
        ("--teacher other", "another vocabulary"),
        ("--student_decoder_layers 4", "has only 3"),
        ("--lora_r 2", "A student cannot have LoRA"),
    ],
)
def test_a_mistake_is_named(flags, cause):
    toys.model().save_pretrained("other")
    jobs.chat_tokenizer().save_pretrained("other")
    with pytest.raises(SystemExit, match=cause):
        train(f"{FLAGS} {flags}")
