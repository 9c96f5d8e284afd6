"""Rows with their weights, labels and extras, read a batch at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from ppmix.data.columns import Columns
from ppmix.data.processes import together
from ppmix.data.sources import Distributed, Source, pieces
from ppmix.data.table import Names, column_name

_T = TypeVar("_T")

LARGEST = 1e100
_LABELLED_PER_CLASS = 16


class Batch(NamedTuple):
    """Consecutive rows."""

    x: np.ndarray  # (n, d) float64
    weight: np.ndarray  # (n,)
    label: np.ndarray | None  # (n,) index of the class, or -1
    start: int  # the number of the first row
    extras: dict[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class Rows:
    """The rows that a fit or a prediction runs over.

    Where several processes hold them, all of this describes the whole, except `batches`.
    """

    x: Any  # (N, d): an array or a `Source`
    weight: np.ndarray | None = None
    label: np.ndarray | None = None
    columns: Columns | None = None  # None reads them all
    #: By name, arrays with an entry for each row. See `ppmix.data.extras`.
    extras: dict[str, np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.x)

    @property
    def n_columns(self) -> int:
        return self.x.shape[1] if self.columns is None else len(self.columns.kept)

    @property
    def streamed(self) -> bool:
        """Whether the rows are read anew for each pass, not copied into memory."""
        return isinstance(self.x, np.memmap | Source)

    @property
    def weights(self) -> np.ndarray:
        return np.broadcast_to(1.0, len(self)) if self.weight is None else self.weight

    @property
    def class_weights(self) -> np.ndarray:
        """(classes,) the weight of each class's labelled rows."""
        return np.zeros(0) if self.label is None else np.bincount(self.label + 1, self.weights)[1:]

    def batches(self) -> Iterator[Batch]:
        """This process's rows. Combine what is found in them through `everywhere`."""
        for start, x in pieces(self.x):
            part = slice(start, start + len(x))
            label = None if self.label is None else self.label[part]
            yield Batch(self._cells(x), self.weights[part], label, start, self.extras_of(part))

    def everywhere(self, work: Callable[[], _T]) -> list[_T]:
        """The result of `work` in each process that holds some of the rows."""
        return together(work) if isinstance(self.x, Distributed) else [work()]

    def _cells(self, x: np.ndarray) -> np.ndarray:
        return np.asarray(x, dtype=float) if self.columns is None else self.columns.narrow(x)

    def extras_of(self, index: np.ndarray | slice) -> dict[str, np.ndarray]:
        """Those of some rows, in memory. The errors are of the fitted columns."""
        extras = {name: np.asarray(values[index]) for name, values in self.extras.items()}
        for name in extras.keys() & {"covariates", "errors"}:
            extras[name] = extras[name].astype(float, copy=False)
        if self.columns is not None and (errors := extras.get("errors")) is not None:
            kept = self.columns.kept
            extras["errors"] = errors[:, kept] if errors.ndim == 2 else errors[:, kept][..., kept]
        return extras

    def take(self, index: np.ndarray | slice) -> "Rows":
        """Some of the rows, in memory, as float64."""
        return Rows(
            self._cells(self.x[index]),
            None if self.weight is None else self.weight[index],
            None if self.label is None else self.label[index],
            extras=self.extras_of(index),
        )

    def joined(self, other: "Rows") -> "Rows":
        """These rows and then the others, both in memory, without their labels."""
        extras = {name: np.concatenate([v, other.extras[name]]) for name, v in self.extras.items()}
        x = np.concatenate([self.x, other.x])
        return Rows(x, np.concatenate([self.weights, other.weights]), extras=extras)

    def with_columns(self, columns: Columns) -> Self:
        return replace(self, columns=columns) if columns.aside.size else self

    def refuse_extremes(self, names: Names) -> bool:
        """Refuse cells that are infinite or whose squares would be. Return whether any is NaN."""
        return any(self.everywhere(lambda: self._refuse_extremes(names)))

    def _refuse_extremes(self, names: Names) -> bool:
        any_missing = False
        for batch in self.batches():
            if is_ordinary(batch.x):
                continue
            any_missing |= bool(np.isnan(batch.x.min()))
            if extremes := np.argwhere(np.abs(batch.x) >= LARGEST)[:1].tolist():
                row, column = extremes[0]
                value = batch.x[row, column]
                raise ValueError(
                    f"x is {'infinite' if np.isinf(value) else f'{value:g}, beyond {LARGEST:g},'} "
                    f"in row {batch.start + row}, {column_name(names, column)}. Remove the row, "
                    "or set the cell to NaN to treat it as missing."
                )
        return any_missing

    def without_empty(self) -> Self:
        """With no weight on the rows in which every cell is missing."""
        found = self.everywhere(
            lambda: [b.start + np.flatnonzero(np.isnan(b.x).all(1)) for b in self.batches()]
        )
        empty = np.concatenate([part for parts in found for part in parts])
        if not empty.size:
            return self
        weight = self.weights.copy()
        weight[empty] = 0
        if not weight.any():
            raise ValueError("x has no rows with a value: every cell is missing (NaN).")
        return replace(self, weight=weight)

    def sample(self, size: int, rng: np.random.Generator) -> "Rows":
        """About `size` rows drawn by weight, with every class; all rows if there are no more."""
        if len(self) <= size or (self.weight is not None and np.count_nonzero(self.weight) <= size):
            return self.take(np.flatnonzero(self.weights))
        if self.weight is None:
            drawn = rng.choice(len(self), size, replace=False)
            weight_of_a_draw = 1.0
        else:
            running = np.cumsum(self.weight)
            drawn = np.searchsorted(
                running, (np.arange(size) + rng.random(size)) / size * running[-1]
            )
            weight_of_a_draw = min(1.0, running[-1] / size)
        if self.label is not None:
            labelled = np.flatnonzero((self.label >= 0) & (self.weights > 0))
            labelled = labelled[np.argsort(self.label[labelled], kind="stable")]
            classes = self.label[labelled]
            rank = np.arange(len(labelled)) - np.searchsorted(classes, classes)
            drawn = np.concatenate(
                [drawn, np.setdiff1d(labelled[rank < _LABELLED_PER_CLASS], drawn)]
            )
        index, repeats = np.unique(drawn, return_counts=True)
        return replace(self.take(index), weight=repeats * weight_of_a_draw)

    def merged(self) -> "Rows":
        """Sorted, with equal rows as one: then neither order nor repeats can steer a start."""
        keys = np.nan_to_num(self.x, nan=np.inf, posinf=np.inf)
        others = [self.label] * (self.label is not None) + flat_extras(self.extras)
        if others:
            keys = np.column_stack([keys, *others])
        order = np.argsort(keys[:, 0])
        if (keys[order[1:], 0] == keys[order[:-1], 0]).any():
            order = np.lexsort(keys.T[::-1])
        keys = keys[order]
        first = np.flatnonzero(np.r_[True, (keys[1:] != keys[:-1]).any(1)])
        return replace(self.take(order[first]), weight=np.add.reduceat(self.weights[order], first))

    def count_distinct(self, enough: int) -> int:
        """The number of distinct rows, or `enough` if there are at least so many."""
        found = np.concatenate(self.everywhere(lambda: self._distinct(enough)))
        return min(len(Rows(found).merged()), enough)

    def _distinct(self, enough: int) -> np.ndarray:
        distinct = np.empty((0, self.n_columns))
        for batch in self.batches():
            x = batch.x[batch.weight > 0]
            for part in (x[: 4 * enough], x[4 * enough :]):
                if len(part):
                    distinct = Rows(np.concatenate([distinct, part])).merged().x
                if len(distinct) >= enough:
                    return distinct[:enough]
        return distinct


def flat_extras(extras: dict[str, np.ndarray]) -> list[np.ndarray]:
    """Each as an (n, m) matrix, in the order of their names."""
    return [extras[name].reshape(len(extras[name]), -1) for name in sorted(extras)]


def is_ordinary(x: np.ndarray) -> bool:
    """True only if no cell is missing, infinite or huge. It costs one dot product."""
    cells = x.ravel("K")
    with np.errstate(over="ignore", invalid="ignore"):
        return bool(cells @ cells < LARGEST**2)
