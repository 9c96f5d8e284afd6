"""The JSON form of a saved file's values."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ppmix._storage.records import RECORDS
from ppmix._util import plain
from ppmix._util.plain import fields_of as fields_of

_NAMES = {kind: name for name, kind in RECORDS.items()}


class UnsavableError(TypeError):
    """A value of a type that a saved file has no form for."""


def encode(value: Any, arrays: list[np.ndarray]) -> Any:
    """The JSON form of a value. Its arrays are added to `arrays`."""
    try:
        return plain.encode(value, arrays, _NAMES.get)
    except plain.NotPlainError as error:
        raise UnsavableError(
            f"A saved fit cannot hold {error}. Give classes and columns "
            "names that are text, numbers, dates or tuples of those; or pickle this fit."
        ) from None


def decode(form: Any, array: Callable[[int], np.ndarray]) -> Any:
    """The value of a JSON form. `array` reads one by its number."""
    return plain.decode(form, array, RECORDS)
