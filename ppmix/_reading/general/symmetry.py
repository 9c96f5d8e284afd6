"""The relabellings that leave a model as it was. Each is one more mode of its posterior."""

from collections.abc import Callable, Iterator
from itertools import combinations
from typing import Protocol

import numpy as np

from ppmix._reading.general.sites import Slot, split

# Up to this many sites, every set of them is tried as one that is sorted together.
_MOST_COMBINED = 8

#: The coordinates of each slot.
Pieces = list[np.ndarray]


class Features(Protocol):
    """What is watched at a point."""

    @property
    def log_prior(self) -> np.ndarray: ...

    @property
    def values(self) -> np.ndarray:
        """Of the slots' sites, end to end."""

    @property
    def of_mixture(self) -> tuple[np.ndarray, ...]:
        """Arrays with the components first."""


class Symmetry:
    """Reorders the sites at a generic point, and watches the prior and the mixture.

    Args:
        point: (P,) the slots' coordinates, end to end.
        sets: (K, P) whether a coordinate sets that component alone, or its weight.
        features: at the coordinates of each slot.
        unconstrained: the coordinates of a site's value.
    """

    def __init__(
        self,
        slots: tuple[Slot, ...],
        point: np.ndarray,
        sets: np.ndarray,
        features: Callable[[Pieces], Features],
        unconstrained: Callable[[str, np.ndarray], np.ndarray],
    ) -> None:
        self.slots = slots
        self.features = features
        self.unconstrained = unconstrained
        self.k = len(sets)
        self.pieces = split(point, (slot.free_shape for slot in slots))
        self.sets = split(sets, (slot.free_shape for slot in slots))
        self.before = features(self.pieces)
        self.values = split(self.before.values, (slot.site.shape for slot in slots))
        self.unmoved = np.arange(self.k)
        # A rotation and an exchange generate every order.
        self.orders = [np.roll(self.unmoved, 1), self._exchange(0, 1)] if self.k > 1 else []

    def is_exchangeable(self) -> bool:
        """Whether reordering the sites reorders the components and leaves the prior as it was."""
        return all(
            self._gives(order, {s: self._moved(s, order) for s in range(len(self.slots))})
            for order in self.orders
        )

    def kinds(self) -> np.ndarray:
        """(K,) for each component, the first that it can change places with."""
        positions = [self._positions(s) for s in range(len(self.slots))]

        def are_alike(i: int, j: int) -> bool:
            moved = {
                s: self._moved(s, self._exchange(*at[[i, j]])) for s, at in enumerate(positions)
            }
            return self._gives(self._exchange(i, j), moved)

        kinds = self.unmoved.copy()
        for j in range(1, self.k):
            kinds[j] = next((i for i in np.unique(kinds[:j]) if are_alike(i, j)), j)
        return kinds

    def n_sorted(self) -> int:
        """How many sets of latents the model sorts, so that K! orders of each give one mixture."""
        count = 0
        left = []
        for s, slot in enumerate(self.slots):
            if slot.axes and not slot.is_param:
                n_columns = sum(self._is_sorted({s: column}) for column in self._columns(s))
                count += n_columns
                if n_columns == 0:
                    left.append(s)
        sizes = range(1, len(left) + 1) if len(left) <= _MOST_COMBINED else (1, len(left))
        taken: set[int] = set()
        for group in (group for size in sizes for group in combinations(left, size)):
            if taken.isdisjoint(group) and self._is_sorted(dict.fromkeys(group, np.array(True))):
                count += 1
                taken.update(group)
        return count

    def _is_sorted(self, masks: dict[int, np.ndarray]) -> bool:
        """Whether these coordinates set every component, yet their order changes nothing."""
        sets = [(self.sets[s] & mask).reshape(self.k, -1) for s, mask in masks.items()]
        if not np.hstack(sets).any(1).all():
            return False
        for order in self.orders:
            moved = {s: np.where(masks[s], self._moved(s, order), self.pieces[s]) for s in masks}
            if not self._gives(self.unmoved, moved):
                return False
        return True

    def _columns(self, s: int) -> Iterator[np.ndarray]:
        """A mask for each vector of K entries in a site, as `sort` takes them one by one."""
        slot = self.slots[s]
        if slot.free_shape == slot.site.shape:
            shape = [1 if axis in slot.axes else n for axis, n in enumerate(slot.free_shape)]
            numbers = np.arange(np.prod(shape)).reshape(shape)
            yield from (numbers == number for number in range(numbers.size))

    def _positions(self, s: int) -> np.ndarray:
        """(K,) where in a site each component lies, which differs if the model reverses it."""
        slot = self.slots[s]
        if len(slot.axes) != 1 or not self._moves_by_entry(s):
            return self.unmoved
        sets = np.moveaxis(self.sets[s], slot.axes[0] + 1, 1)
        positions = sets.any(axis=tuple(range(2, sets.ndim))).argmax(1)
        return positions if np.array_equal(np.sort(positions), self.unmoved) else self.unmoved

    def _moves_by_entry(self, s: int) -> bool:
        """Whether the coordinates have the components' axes, as those of a simplex do not."""
        slot = self.slots[s]
        return all(slot.free_shape[a : a + 1] == slot.site.shape[a : a + 1] for a in slot.axes)

    def _moved(self, s: int, order: np.ndarray) -> np.ndarray:
        slot = self.slots[s]
        if self._moves_by_entry(s):
            return slot.reordered(self.pieces[s], order)
        return self.unconstrained(slot.site.name, slot.reordered(self.values[s], order))

    def _exchange(self, i: int, j: int) -> np.ndarray:
        order = self.unmoved.copy()
        order[[i, j]] = j, i
        return order

    def _gives(self, order: np.ndarray, moved: dict[int, np.ndarray]) -> bool:
        """Whether moving these slots puts the components in this order, under the same prior."""
        after = self.features([moved.get(s, piece) for s, piece in enumerate(self.pieces)])
        pairs = [(self.before.log_prior, after.log_prior)] + [
            (old[order], new[: self.k])
            for old, new in zip(self.before.of_mixture, after.of_mixture)
            if len(old)
        ]
        return all(
            np.allclose(old, new, rtol=0, atol=1e-10 * np.nan_to_num(np.abs(old), posinf=0).max())
            for old, new in pairs
        )
