import datasets
import pytest
import torch
import toys

from s2strain import Seq2SeqTrainer, Seq2SeqTrainingArguments


def make_loaders(rows):
    args = Seq2SeqTrainingArguments("out", use_cpu=True, max_steps=1)
    trainer = Seq2SeqTrainer(toys.model(layers=1), args, train_dataset=rows, processing_class=toys.tokenizer())
    trainer.get_train_dataloader()
    trainer.get_train_dataloader()


def rows(*labels):
    return [{"input_ids": [5, toys.EOS], "labels": [*labels, toys.EOS, -100]}] * 600


@pytest.mark.parametrize(
    "store", [list, datasets.Dataset.from_list, lambda rows: datasets.Dataset.from_list(rows).with_format("torch")]
)
def test_labels_that_are_largely_unknown_give_one_warning(store, said):
    make_loaders(store(rows(5, 6, 7)))
    assert not said("unknown")
    make_loaders(store(rows(5, toys.tokenizer().unk_token_id, 7)))
    (warning,) = said("unknown")
    assert "25.0% of the target tokens" in warning and "w5 <unk> w7" in warning


def test_rows_that_are_built_on_the_fly_are_not_built_for_the_check(said):
    built = []

    def build(batch):
        built.append(batch)
        return batch

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return map(build, unknown)

    unknown = rows(toys.tokenizer().unk_token_id)
    make_loaders(datasets.Dataset.from_list(unknown).with_transform(build))
    make_loaders(Stream())
    assert not built and not said("unknown")
