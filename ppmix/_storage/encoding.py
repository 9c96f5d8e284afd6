"""The JSON form of a saved file's values."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ppmix._storage.records import RECORDS
from ppmix._util import plain
from ppmix.families.base import FAMILIES, Family

_NAMES = {kind: name for name, kind in RECORDS.items()}
_FAMILY = "family "  # and the name of a user's class


class UnknownFamilyError(ValueError):
    """A file's components are of a user's family that is not registered."""


class UnsavableError(TypeError):
    """A value of a type that a saved file has no form for."""


def encode(value: object, arrays: list[np.ndarray]) -> Any:
    """The JSON form of a value. Its arrays are added to `arrays`."""
    try:
        return plain.encode(value, arrays, _name_of)
    except plain.NotPlainError as error:
        raise UnsavableError(
            f"A saved fit cannot hold {error}. Give classes and columns "
            "names that are text, numbers, dates or tuples of those; or pickle this fit."
        ) from None


def decode(
    form: Any, array: Callable[[int], np.ndarray], changed: Mapping[str, Callable[..., Any]]
) -> Any:
    """The value of a JSON form. `array` reads one by its number; `changed` replaces records."""
    families = {_FAMILY + kind.__name__: kind for kind in reversed(FAMILIES)}
    try:
        return plain.decode(form, array, {**RECORDS, **families, **changed})
    except plain.UnknownRecordError as error:
        if not error.tag.startswith(_FAMILY):
            raise
        raise UnknownFamilyError(
            f"This fit needs the {error.tag}. Register that class before ppmix.load."
        ) from None


def _name_of(kind: type) -> str | None:
    return _NAMES.get(kind) or (_FAMILY + kind.__name__ if issubclass(kind, Family) else None)
