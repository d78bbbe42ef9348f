"""Several corpora as one training set: how many rows each gives to an epoch, and which."""

from collections.abc import Mapping, Sized
from typing import TypeGuard, cast

import numpy as np
from torch.utils.data import IterableDataset

from ..config.checks import did_you_mean
from ..errors import InputError
from ..types import IndexedRows, Row, Rows

_HELD_OUT = {"validation", "dev", "test"}


def is_mixture(dataset: object) -> TypeGuard[Mapping[str, Rows]]:
    """A dict with row numbers as its keys is a data set to torch."""
    return isinstance(dataset, Mapping) and bool(dataset) and all(isinstance(name, str) for name in dataset)


def check_corpora(corpora: Mapping[str, Rows], has_weights: bool) -> None:
    if "input_ids" in corpora:
        raise InputError("train_dataset is a dict of columns. Make it a data set: datasets.Dataset.from_dict(...).")
    held_out = sorted(_HELD_OUT & {*corpora})
    if "train" in corpora and held_out and not has_weights:
        raise InputError(
            f"train_dataset holds all the splits, and would train on {held_out[0]!r} too. Pass its ['train'], or "
            "set dataset_weights to mix them."
        )
    for name, rows in corpora.items():
        if isinstance(rows, IterableDataset | str) or not isinstance(rows, Sized):
            raise InputError(
                f"The corpus {name!r} is not a data set with a length. Mix streams with datasets.interleave_datasets."
            )


def check_weight_names(weights: Mapping[str, float], names: list[str]) -> None:
    for name in weights:
        if name not in names:
            raise InputError(f"dataset_weights: there is no corpus {name!r} among {names}.{did_you_mean(name, names)}")
    for name in names:
        if name not in weights:
            raise InputError(f"dataset_weights has no weight for {name!r}. A weight of 0 leaves a corpus out.")


class Concatenated:
    """The corpora's rows under one numbering."""

    def __init__(self, corpora: Mapping[str, Rows]) -> None:
        self._corpora = [cast(IndexedRows, rows) for rows in corpora.values()]
        self._starts = np.cumsum([0, *map(len, self._corpora)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, row: int) -> Row:
        corpus = int(self._starts.searchsorted(row, side="right")) - 1
        return self._corpora[corpus][row - int(self._starts[corpus])]


class Mix:
    """Each corpus is an endless run of shuffled passes, from which a round takes the next ``quotas`` rows.

    Args:
        multiple: A round has as many rows as all corpora together, rounded down to a multiple of this.
    """

    def __init__(
        self,
        sizes: Mapping[str, int],
        weights: Mapping[str, float] | None,
        temperature: float | None,
        seed: int,
        multiple: int = 1,
    ) -> None:
        self.names = list(sizes)
        self.sizes = np.array(list(sizes.values()))
        self._seed = seed
        self._starts = np.cumsum([0, *self.sizes])
        if weights is None:
            wanted = (self.sizes / self.sizes.max()) ** (1 / (temperature or 1))
        else:
            check_weight_names(weights, self.names)
            wanted = np.array([weights[name] for name in self.names], dtype=float)
        rows = int(self.sizes.sum()) // multiple * multiple
        if rows < len(self.names):
            raise InputError(f"dataloader_drop_last leaves too few of {self.sizes.sum()} rows. Turn it off.")
        self.quotas = _whole_rows(wanted / wanted.sum(), rows)

    def corpus_of(self, rows: list[int] | np.ndarray) -> np.ndarray:
        return self._starts.searchsorted(rows, side="right") - 1

    def draw(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """A round's rows with the corpora evenly interleaved, and the places at which one of them starts over."""
        rng = np.random.default_rng([self._seed, number])
        rows = []
        keys = []
        restarts = []
        for corpus, (size, quota) in enumerate(zip(self.sizes.tolist(), self.quotas.tolist(), strict=True)):
            if not quota:
                continue
            draws = np.arange(number * quota, (number + 1) * quota)
            passes = range(draws[0] // size, draws[-1] // size + 1)
            shuffled = [np.random.default_rng([self._seed, corpus, each, 1]).permutation(size) for each in passes]
            rows.append(self._starts[corpus] + np.concatenate(shuffled)[draws - passes[0] * size])
            keys.append((np.arange(quota) + rng.random(quota)) / quota)
            restarts.append((draws % size == 0) & (draws > draws[0]))
        order = np.argsort(np.concatenate(keys), kind="stable")
        return np.concatenate(rows)[order], np.flatnonzero(np.concatenate(restarts)[order])

    def describe(self, epochs: float) -> list[str]:
        width = max(map(len, self.names))
        digits = len(f"{self.sizes.max():,}")
        return [
            f"  {name:<{width}}  {size:>{digits},} rows  {quota / self.quotas.sum():>6.1%} of "
            f"the mix  {quota / size:.3g} time(s) an epoch, {epochs * quota / size:.3g} in the run"
            for name, size, quota in zip(self.names, self.sizes, self.quotas, strict=True)
        ]


def _whole_rows(shares: np.ndarray, rows: int) -> np.ndarray:
    """By largest remainders. No corpus with a share goes without a row."""
    exact = np.round(shares * rows, 6)
    quotas = np.floor(exact).astype(np.int64)
    quotas[np.argsort(quotas - exact, kind="stable")[: rows - quotas.sum()]] += 1
    for corpus in np.flatnonzero((quotas == 0) & (shares > 0)):
        quotas[quotas.argmax()] -= 1
        quotas[corpus] = 1
    return quotas
