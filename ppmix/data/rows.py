"""Rows with their weights, labels and extras, read a batch at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from operator import is_
from typing import Any, NamedTuple, Self, TypeVar

import jax
import numpy as np

from ppmix.data.columns import Columns
from ppmix.data.processes import together
from ppmix.data.sources import Distributed, Source, Stream, pieces, within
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


#: Adds a batch to what has been found in the earlier ones, which is None at first.
#: Folds that find the same thing are equal, and hash alike.
Fold = Callable[[Any, Batch], _T]


class _Findings(NamedTuple):
    """The results of some folds. They hold while all that `Rows.batches` reads stays the same."""

    read_from: tuple[object, ...]
    found: dict[Fold[Any], Any]


class Mirror(NamedTuple):
    """A JAX array that was given as x, and its copy on the host."""

    host: np.ndarray
    device: jax.Array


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
    mirror: Mirror | None = None
    findings: _Findings | None = None  # see `read_ahead`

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

    def tiles(self, size: int) -> Iterator[tuple[slice, "Rows"]]:
        """This process's rows in memory, at most `size` at a time, with their positions."""
        for x, weight, label, first, extras in self.batches():
            whole = Rows(x, weight, label, extras=extras)
            for start in range(0, len(x), size):
                part = slice(start, min(start + size, len(x)))
                yield slice(first + start, first + part.stop), whole.take(part)

    def folded(self, fold: Fold[_T]) -> _T:
        """What a fold finds in this process's rows. They are read, unless it was read ahead."""
        known = self.findings
        if known and fold in known.found and all(map(is_, known.read_from, self._read_from)):
            return known.found[fold]
        return self._in_one_reading([fold])[fold]

    def read_ahead(self, folds: Sequence[Fold[Any]]) -> Self:
        """These rows, with the results of several folds that share one reading."""
        found: dict[Fold[Any], Any] = {}
        self.everywhere(lambda: found.update(self._in_one_reading(folds)))
        return replace(self, findings=_Findings(self._read_from, found))

    def _in_one_reading(self, folds: Sequence[Fold[Any]]) -> dict[Fold[Any], Any]:
        found = dict.fromkeys(folds)
        for batch in self.batches():
            for fold, earlier in found.items():
                found[fold] = fold(earlier, batch)
        return found

    @property
    def _read_from(self) -> tuple[object, ...]:
        return type(self), self.x, self.weight, self.label, self.columns, self.extras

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
        if self.findings and isinstance(self.x, Stream) and isinstance(index, np.ndarray):
            cells = self.folded(Gather.of(index))
        else:
            cells = self._cells(self.x[index])
        return Rows(
            cells,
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
        return any(self.everywhere(lambda: self.folded(RefuseExtremes(names))))

    def without_empty(self) -> Self:
        """With no weight on the rows in which every cell is missing."""
        found = self.everywhere(lambda: self.folded(add_empty))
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
        index, weight = self.drawn(size, rng)
        return replace(self.take(index), weight=weight)

    def drawn(self, size: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray | None]:
        """The numbers of the rows of a `sample`, and their weights in it."""
        if len(self) <= size or (self.weight is not None and np.count_nonzero(self.weight) <= size):
            index = np.flatnonzero(self.weights)
            return index, None if self.weight is None else self.weight[index]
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
        return index, repeats * weight_of_a_draw

    def merged(self) -> "Rows":
        """Sorted, with equal rows as one: then neither order nor repeats can steer a start."""
        keys = np.nan_to_num(self.x, nan=np.inf, posinf=np.inf)
        others = ([] if self.label is None else [self.label]) + flat_extras(self.extras)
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


@dataclass(frozen=True)
class RefuseExtremes:
    """The fold of `Rows.refuse_extremes`."""

    names: Names = field(compare=False)

    def __call__(self, any_missing: bool | None, batch: Batch) -> bool:
        if is_ordinary(batch.x):
            return bool(any_missing)
        if extremes := np.argwhere(np.abs(batch.x) >= LARGEST)[:1].tolist():
            row, column = extremes[0]
            value = batch.x[row, column]
            raise ValueError(
                f"x is {'infinite' if np.isinf(value) else f'{value:g}, beyond {LARGEST:g},'} "
                f"in row {batch.start + row}, {column_name(self.names, column)}. Remove the row, "
                "or set the cell to NaN to treat it as missing."
            )
        return any_missing or bool(np.isnan(batch.x.min()))


@dataclass(frozen=True)
class Gather:
    """The fold that takes the cells of some rows."""

    numbers: bytes  # as int64, in a form that hashes

    @classmethod
    def of(cls, index: np.ndarray) -> Self:
        return cls(index.astype(np.int64).tobytes())

    def __call__(self, cells: np.ndarray | None, batch: Batch) -> np.ndarray:
        index = np.frombuffer(self.numbers, np.int64)
        if cells is None:
            cells = np.empty((len(index), batch.x.shape[1]))
        here = within(index, batch.start, len(batch.x))
        cells[here] = batch.x[index[here] - batch.start]
        return cells


def add_empty(found: list[np.ndarray] | None, batch: Batch) -> list[np.ndarray]:
    """The fold that lists the rows in which every cell is missing."""
    suspects = np.flatnonzero(np.isnan(batch.x[:, 0]))
    return [*(found or []), batch.start + suspects[np.isnan(batch.x[suspects]).all(1)]]


def flat_extras(extras: dict[str, np.ndarray]) -> list[np.ndarray]:
    """Each as an (n, m) matrix, in the order of their names."""
    return [extras[name].reshape(len(extras[name]), -1) for name in sorted(extras)]


def is_ordinary(x: np.ndarray) -> bool:
    """True only if no cell is missing, infinite or huge. It costs one dot product."""
    cells = x.ravel("K")
    with np.errstate(over="ignore", invalid="ignore"):
        return bool(cells @ cells < LARGEST**2)
