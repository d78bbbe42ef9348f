"""On CUDA a batch is packed by what the collator found, so the host never waits for the device."""

import pytest
import torch
import toys
from on_cuda import NEEDS_CUDA, use_devices
from operators import READS, Operators, tensors
from pytest import approx

import s2strain

pytestmark = NEEDS_CUDA


class DeviceReads(Operators):
    from_device = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if any(own.is_cuda for own in tensors(args)):
            self.from_device += func.overloadpacket.__name__ in READS or any(own.is_cpu for own in tensors(result))
        return result


class Counting(s2strain.Seq2SeqTrainer):
    def compute_loss(self, model, inputs, **options):
        with DeviceReads() as self.seen:
            return super().compute_loss(model, inputs, **options)


class Masking(s2strain.Seq2SeqTrainer):
    def compute_loss(self, model, inputs, **options):
        inputs["labels"][:, 0] = -100
        return super().compute_loss(model, inputs, **options)


def trained(family, cls, **options):
    rows = (toys.chats if family == "llama" else toys.rows)(16)
    run = toys.trainer(toys.model(family), rows, cls=cls, use_cpu=False, max_steps=2, optim="sgd", **options)
    run.loss = run.train().training_loss
    return run


@pytest.mark.parametrize("family", ["t5", "bart", "llama"])
def test_packing_reads_nothing_from_the_device(family, monkeypatch):
    use_devices(1, monkeypatch)
    packed, padded = (trained(family, Counting, pack_batches=packs) for packs in (True, False))
    assert packed._objective.packer.has_packed and packed.loss == approx(padded.loss, rel=1e-4)
    torch.testing.assert_close(packed.model.state_dict(), padded.model.state_dict(), rtol=0, atol=1e-5)
    assert packed.seen.from_device == 0 < padded.seen.from_device


def test_labels_that_change_on_the_device_keep_their_padding(monkeypatch, said):
    use_devices(1, monkeypatch)
    assert trained("t5", Masking).loss == trained("t5", Masking, pack_batches=False).loss
    assert len(said("your code has changed them")) == 1
