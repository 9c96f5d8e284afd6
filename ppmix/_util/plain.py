"""Values as JSON and plain arrays, for files and for other processes. Reading them runs no code.

Whatever JSON lacks is an object with one key, which says what it is.
"""

import datetime
import math
from collections.abc import Callable, Mapping
from dataclasses import fields
from decimal import Decimal
from typing import Any

import numpy as np

# Each type's tag, and the way to its plain form and back.
_PLAIN: dict[type, tuple[str, Callable[[Any], Any], Callable[[Any], Any]]] = {
    float: ("float", repr, float),
    bytes: ("bytes", bytes.hex, bytes.fromhex),
    Decimal: ("decimal", str, Decimal),
    datetime.date: ("date", str, datetime.date.fromisoformat),
    datetime.time: ("time", str, datetime.time.fromisoformat),
    datetime.datetime: ("datetime", str, datetime.datetime.fromisoformat),
    datetime.timedelta: (
        "microseconds",
        lambda span: span // datetime.timedelta.resolution,
        lambda count: count * datetime.timedelta.resolution,
    ),
}
_READERS = {tag: back for tag, _, back in _PLAIN.values()}
_CONTAINERS = {"tuple": tuple, "dict": dict}


class NotPlainError(TypeError):
    """A value of a type that has no plain form. The message describes the value."""


class UnknownRecordError(ValueError):
    def __init__(self, tag: str) -> None:
        super().__init__(f"this release knows no record {tag!r}")
        self.tag = tag


def fields_of(record: Any) -> dict[str, Any]:
    """Of a named tuple or a dataclass."""
    if isinstance(record, tuple):
        return record._asdict()  # type: ignore[attr-defined]
    return {field.name: getattr(record, field.name) for field in fields(record)}


def encode(value: Any, arrays: list[np.ndarray], name_of: Callable[[type], str | None]) -> Any:
    """The JSON form of a value. Its arrays are added to `arrays`; `name_of` names its records."""
    kind = type(value)
    if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
        return value
    if kind is list:
        return [encode(item, arrays, name_of) for item in value]
    if kind is tuple:
        return {"tuple": encode(list(value), arrays, name_of)}
    if record := name_of(kind):
        return {record: {name: encode(v, arrays, name_of) for name, v in fields_of(value).items()}}
    if isinstance(value, Mapping):
        return {"dict": [encode(list(pair), arrays, name_of) for pair in value.items()]}
    if hasattr(value, "__array__") and not (array := np.asarray(value)).dtype.hasobject:
        arrays.append(array)
        return {"scalar" if isinstance(value, np.generic) else "array": len(arrays) - 1}
    # A subclass, such as pandas' Timestamp, is kept as its base if it comes back equal.
    for tag, forth, back in (_PLAIN[base] for base in kind.__mro__ if base in _PLAIN):
        if kind in _PLAIN or back(forth(value)) == value:
            return {tag: forth(value)}
    raise NotPlainError(f"{value!r:.60}, of type {kind.__name__}")


def decode(
    form: Any, array: Callable[[int], np.ndarray], records: Mapping[str, Callable[..., Any]]
) -> Any:
    """The value of a JSON form. `array` reads one by its number."""
    if isinstance(form, list):
        return [decode(item, array, records) for item in form]
    if not isinstance(form, dict):
        return form
    ((tag, content),) = form.items()
    if tag == "array":
        return array(content)
    if tag == "scalar":
        return array(content)[()]
    if tag in _CONTAINERS:
        return _CONTAINERS[tag](decode(content, array, records))
    if tag in _READERS:
        return _READERS[tag](content)
    if tag not in records:
        raise UnknownRecordError(tag)
    return records[tag](**{name: decode(item, array, records) for name, item in content.items()})
