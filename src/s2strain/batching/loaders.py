"""Build the loaders of our own samplers."""

from functools import partial
from typing import Any, cast

import torch
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader, Dataset, IterableDataset
from transformers import TrainingArguments
from transformers.trainer_pt_utils import AcceleratorConfig
from transformers.trainer_utils import seed_worker

from ..backends.loader_workers import lasting_worker_options
from ..types import Collator, Inputs, Options, Row, Rows


def worker_options(args: TrainingArguments) -> Options:
    workers = args.dataloader_num_workers
    if not workers:
        return {}
    seed = partial(seed_worker, num_workers=workers, rank=args.process_index)
    return {
        "num_workers": workers,
        "persistent_workers": args.dataloader_persistent_workers,
        "prefetch_factor": args.dataloader_prefetch_factor,
        **lasting_worker_options(seed, args.dataloader_multiprocessing_context),
    }


def pins_memory(args: TrainingArguments) -> bool:
    return args.dataloader_pin_memory and args.device.type not in ("cpu", "mps", "xla")


def _unchanged(row: object) -> object:
    return row


def row_loader(stream: Rows, args: TrainingArguments) -> DataLoader[Row]:
    """A stream's rows one by one, read by the loader's workers."""
    return DataLoader(
        cast(Dataset[Row], stream),
        batch_size=None,
        collate_fn=_unchanged,
        generator=torch.Generator(),
        **worker_options(args),
    )


def training_loader(
    dataset: Rows | IterableDataset[list[Row]], collate: Collator, args: TrainingArguments, **options: Any
) -> DataLoader[Inputs]:
    """A loader for batches that are one rank's already, so accelerate only places them on the device."""
    # With a generator of its own, starting an epoch leaves the dropout's random numbers alone.
    loader = DataLoader(
        cast(Dataset[Row], dataset),
        collate_fn=collate,
        pin_memory=pins_memory(args),
        generator=torch.Generator(),
        **options,
    )
    return prepare_data_loader(
        loader,
        args.device,
        num_processes=1,
        process_index=0,
        put_on_device=True,
        dispatch_batches=False,
        non_blocking=cast(AcceleratorConfig, args.accelerator_config).non_blocking,
    )
