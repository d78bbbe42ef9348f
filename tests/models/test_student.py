import copy

import pytest
import torch
import toys
from torch import nn

from s2strain import make_student

ROWS = toys.rows(4)


def layers_of(stack):
    return stack.block if hasattr(stack, "block") else stack.layers


@pytest.mark.parametrize("family", [*toys.FAMILIES, "whisper"])
def test_a_student_computes_what_the_teachers_chosen_layers_do(family):
    speech = family == "whisper"
    teacher = toys.whisper(encoder_layers=6, decoder_layers=6) if speech else toys.model(family, layers=6)
    teacher.generation_config.num_beams = 3
    student, by_hand = make_student(teacher, encoder_layers=2, decoder_layers=3), copy.deepcopy(teacher)
    for stack, kept in ((by_hand.get_encoder(), (0, 5)), (by_hand.get_decoder(), (0, 2, 5))):
        layers = layers_of(stack)
        setattr(stack, "block" if hasattr(stack, "block") else "layers", nn.ModuleList(layers[at] for at in kept))
    inputs = {"input_features": torch.randn(1, 4, 20)} if speech else {"input_ids": torch.tensor([[5, 6, 7, 1]])}
    inputs |= {"decoder_input_ids": torch.tensor([[3, 8, 9]]), "use_cache": False}
    student.save_pretrained("student")
    for each in (student, type(teacher).from_pretrained("student")):
        torch.testing.assert_close(each(**inputs).logits, by_hand(**inputs).logits)
        assert each.num_parameters() == by_hand.num_parameters() and each.generation_config.num_beams == 3
    assert not {each.data_ptr() for each in student.state_dict().values()} & {
        each.data_ptr() for each in teacher.state_dict().values()
    }
    assert len(layers_of(teacher.get_decoder())) == 6


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_a_student_generates_with_its_cache_in_both_decoders(family):
    student = make_student(toys.model(family, layers=4), decoder_layers=2)
    output = toys.trainer(student, predict_with_generate=True).predict(ROWS, max_length=8).predictions
    uncached = toys.generated(student, ROWS, max_length=8, use_cache=False)
    assert toys.trimmed(output) == toys.generated(student, ROWS, max_length=8) == uncached


def test_dtype_and_whispers_alignment_heads_carry_over():
    teacher = toys.whisper(decoder_layers=6).bfloat16()
    teacher.generation_config.alignment_heads = [[1, 0], [2, 1], [5, 0]]
    student = make_student(teacher, decoder_layers=3)
    assert student.dtype == torch.bfloat16 and student.generation_config.alignment_heads == [[1, 1], [2, 0]]


@pytest.mark.parametrize(
    ("teacher", "layers", "cause"),
    [
        (toys.model, 3, "has only 2"),
        (toys.model, 0, "at least 1"),
        (lambda: toys.model("llama"), 1, "not of llama"),
        (lambda: toys.lora(toys.model()), 1, "adapter merged"),
    ],
)
def test_a_student_that_cannot_be_made_is_refused(teacher, layers, cause):
    with pytest.raises(ValueError, match=cause):
        make_student(teacher(), decoder_layers=layers)
