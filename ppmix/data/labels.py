"""Which labels are classes, and which one marks a row that has none."""

from collections.abc import Hashable, Iterable, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from ppmix.data.table import as_labels


class Unstated:
    """The default of `unlabelled=`. Unlike None, it does not say that -1 is a class."""


def as_classes(
    labels: Any, n_rows: int, unlabelled: Hashable, what: str = "labels"
) -> tuple[list[Hashable], np.ndarray]:
    """The classes, and each row's index among them: -1 for None, NaN and `unlabelled`."""
    names, codes = as_labels(labels, n_rows, what)
    if unlabelled is Unstated:
        if others := beside_minus_one(names):
            raise ValueError(
                f"In {what}, -1 stands beside {others}, so it may be a class or scikit-learn's "
                "mark for a row without one. Pass unlabelled=-1 if it marks such rows, or "
                "unlabelled=None if it is a class."
            )
        return names, codes
    if not isinstance(unlabelled, Hashable):
        raise TypeError(f"unlabelled must be one label, such as -1, not {unlabelled!r:.60}.")
    marks, _ = as_labels([unlabelled], 1)  # in the type that it has among the names
    if isinstance(unlabelled, Integral):
        marks.append(str(unlabelled))  # what it becomes in an array of text
    rest = [name for name in names if name not in marks]
    classes, _ = as_labels(rest, len(rest))  # a mark of another type kept them from being sorted
    return classes, recoded(codes, names, classes)


def recoded(
    codes: np.ndarray, names: Sequence[Hashable], classes: Sequence[Hashable]
) -> np.ndarray:
    """Indices into `names` as indices into `classes`; -1 for a name that is not among those."""
    place = {name: j for j, name in enumerate(classes)}
    return np.array([*(place.get(name, -1) for name in names), -1], np.int32)[codes]


def beside_minus_one(names: Iterable[Hashable]) -> str | None:
    """What makes -1 ambiguous: scikit-learn marks unlabelled rows so, beside "0" or "names"."""
    given = set(names)
    if {-1, 0} <= given or {"-1", "0"} <= given:
        return "0"
    return "names" if -1 in given and any(isinstance(name, str) for name in given) else None
