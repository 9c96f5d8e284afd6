"""What goes into the data pass and comes out of it, whatever the family."""

from enum import StrEnum
from typing import Any, NamedTuple, Protocol, Self, TypeAlias

import numpy as np

#: A NumPy array, or a traced JAX array in a compiled pass.
Array: TypeAlias = Any
#: numpy, or its like for JAX.
Namespace: TypeAlias = Any
#: A family's own record of K components, and of their sums over the rows. Both are named
#: tuples. The first has the members of `AnyComponents`. The second has `at` as its first field, and
#: `count`, `share`, `value`, `total` and `take`, as `Totals` does. The rest is the family's.
OwnComponents: TypeAlias = Any
OwnStatistics: TypeAlias = Any

#: Matrices of the first size run fastest on NumPy's threads, and on a CPU above the second even
#: beside a compiled program.
WIDE_BLOCK, MOST_COMPILED_BLOCK = 36, 64
#: The extra in which a family may encode the cells whose gaps its arithmetic has to know of.
AMOUNTS = "amounts"


class AnyComponents(Protocol):
    """All that the pass, the loop and the search use of a family's components."""

    @property
    def weight(self) -> np.ndarray:
        """(K,) E weight."""

    @property
    def log_weight(self) -> np.ndarray:
        """(K,) E ln weight."""

    @property
    def log_noise(self) -> float | None:
        """E ln weight of the noise component."""

    @property
    def owner(self) -> np.ndarray | None:
        """(K,) each one's labelled class, or -1. None where each class has only its first."""

    # For `groups=`, the record also has the field `group_offset`: None, or (K, G) what each group
    # adds to `log_weight`, with one more row for any noise. Its statistics have `group_share`,
    # which is `share` by group. The pass alone reads the first and writes the second.

    def take(self, index: np.ndarray) -> Self:
        """Some of the components, in this order."""


class Counts(NamedTuple):
    """The sums that the pass makes itself. r is a responsibility, and w the objective's weight."""

    count: Array  # type: ignore[assignment]  # (K,) sum r; None where it equals `share`
    share: Array  # (K,) sum w, or (K + 1,) with noise; None where the family sums it
    value: Array  # the sum of the objective's row values
    total: Array  # N
    by_group: Array = None  # `share`, for each group


class Expectations(NamedTuple):
    """The components of a family that has no record of its own."""

    weight: np.ndarray  # (K,) E weight
    log_weight: np.ndarray  # (K,) E ln weight
    terms: dict[str, np.ndarray]  # each (K, ...): what the family's factors expect
    log_noise: float | None = None
    owner: np.ndarray | None = None
    group_offset: np.ndarray | None = None

    def take(self, index: np.ndarray) -> "Expectations":
        terms = {name: values[index] for name, values in self.terms.items()}
        owner = None if self.owner is None else self.owner[index]
        offset = reordered(self.group_offset, index, len(self.weight))
        return Expectations(
            self.weight[index], self.log_weight[index], terms, self.log_noise, owner, offset
        )


class Totals(NamedTuple):
    """The statistics of a family that has no record of its own. Rows enter with their weights."""

    at: OwnComponents
    count: np.ndarray  # type: ignore[assignment]  # (K,) the sum of the responsibilities
    share: np.ndarray  # (K,) the sum of the objective's weights; (K + 1,) with noise
    sums: dict[str, np.ndarray]  # each (K, ...): what `Family.accumulate` returned, over all rows
    value: float  # the sum of the objective's row values
    total: float  # N
    group_share: np.ndarray | None = None

    @classmethod
    def of(cls, at: OwnComponents, counts: Counts, sums: dict[str, np.ndarray]) -> "Totals":
        """From what a pass returns, without its spare slots."""
        k = len(at.weight)
        count = counts.share if counts.count is None else counts.count
        sums = {name: values[:k] for name, values in sums.items()}
        return cls(at, count[:k], counts.share, sums, counts.value, counts.total)

    @property
    def mass(self) -> np.ndarray:
        """(K,) the rows behind each component's `sums`."""
        return self.share[: len(self.count)]

    def take(self, order: np.ndarray) -> "Totals":
        return self._replace(
            at=self.at.take(order),
            count=self.count[order],
            share=reordered(self.share, order, len(self.count)),
            sums={name: values[order] for name, values in self.sums.items()},
            group_share=reordered(self.group_share, order, len(self.count)),
        )


def reordered(values: Array, order: np.ndarray, k: int) -> Array:
    """Some of the first k entries, and then the noise's. None stays None."""
    return None if values is None else np.concatenate([values[order], values[k:]])


def owners(owner: np.ndarray | None, size: int, n_classes: int) -> np.ndarray:
    """(size,) the class of each component, and then of any noise; -1 where there is none."""
    given = np.arange(n_classes) if owner is None else owner
    return np.r_[given, np.full(size - len(given), -1)]


def allowed(label: Array, owner: np.ndarray | None, size: int) -> Array:
    """(N, size) the components that each row may belong to."""
    return (label[:, None] < 0) | (label[:, None] == owners(owner, size, size))


def occupied(count: np.ndarray, n_classes: int) -> np.ndarray:
    """The unlabelled components that hold rows."""
    return n_classes + np.flatnonzero(count[n_classes:] > 0.5)


class Holes(StrEnum):
    """Which cells the rows of a chunk lack."""

    NONE = "none"
    ONE_PATTERN = "the same in every row"
    MANY_PATTERNS = "each row's own"


class Chunk(NamedTuple):
    """Rows to process together. Padding repeats a row, with weight 0."""

    x: Array  # (rows, d)
    weight: Array  # (rows,)
    label: Array  # (rows,) or None
    holes: Array  # the missing columns, for a family with matrices; otherwise None
    memo: dict[str, Any] | None = None  # what an eager pass keeps of these rows between sweeps
    extras: dict[str, Array] = {}  # noqa: RUF012  # as in `Rows`, each (rows, ...)


class Request(NamedTuple):
    """What the pass is about to do, for a family that suits its arithmetic to that."""

    slots: np.ndarray | slice  # the component in each slot; spare slots repeat the last
    holes: Holes
    compiled: bool
    predictive: bool  # whether the density wanted is the posterior predictive one
    memo: dict[str, Any]  # the family's own, kept between sweeps of the same rows


class Kernel(Protocol):
    """A family's arithmetic on one chunk. A program is compiled for each, so equal ones hash alike.

    `terms` is what `Family.prepare` returned beside it.
    """

    @property
    def sums_weights(self) -> bool:
        """Whether its sums include those of the weights, so that the pass need not make them."""

    def score(self, xp: Namespace, terms: Any, chunk: Chunk, offset: Array) -> tuple[Array, Any]:
        """(slots, rows) log densities plus the (slots, 1) `offset`, and what `sums` reuses."""

    def sums(self, xp: Namespace, scored: Any, chunk: Chunk, weight: Array) -> Any:
        """Tuples or dicts of arrays that add over chunks, from (slots, rows) weights."""

    def scratch(self, k: int, d: int, n_holes: int) -> int:
        """The numbers that each row adds to the arrays that should stay in cache."""
