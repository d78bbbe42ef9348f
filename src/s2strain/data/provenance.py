"""How ``prepare_data`` made a data set. Kept in its description, which survives shuffling, splitting and saving."""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from torch.utils.data import ConcatDataset, Subset

from ..types import Options

if TYPE_CHECKING:
    from datasets import Dataset

_MARK = "s2strain.prepare_data, format 1: "


class Provenance(NamedTuple):
    """``kind`` names the kind of model, and ``keys`` are the config keys that it must be used with."""

    kind: str
    split: str
    keys: Options

    def attach(self, dataset: "Dataset") -> None:
        dataset.info.description = _MARK + json.dumps(self._asdict())


def provenance_of(dataset: object) -> list[Provenance]:
    """One for each different part of a concatenation or a dict of data sets, and none for other rows."""
    if isinstance(dataset, Mapping):
        return [part for name, own in dataset.items() if isinstance(name, str) for part in provenance_of(own)]
    if isinstance(dataset, Subset):
        return provenance_of(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        parts = [part for own in dataset.datasets for part in provenance_of(own)]
        return [part for place, part in enumerate(parts) if part not in parts[:place]]
    lines = str(getattr(getattr(dataset, "info", None), "description", "")).split("\n")
    return [Provenance(**json.loads(line.removeprefix(_MARK))) for line in lines if line.startswith(_MARK)]
