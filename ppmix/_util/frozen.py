"""Make a record, and all that it holds, read-only."""

from dataclasses import is_dataclass
from typing import Any, NoReturn, TypeVar

import numpy as np

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class FrozenDict(dict[_Key, _Value]):
    """A dict that cannot be changed. Unlike a mapping proxy it pickles, and prints as a dict."""

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("This dict is read-only; change a copy, dict(...).")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[type, tuple[dict[_Key, _Value]]]:
        return type(self), (dict(self),)


class ReadOnly:
    """For a frozen dataclass whose arrays and dicts are read-only too."""

    def __post_init__(self) -> None:
        freeze(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        freeze(self)  # arrays are unpickled as writeable


def freeze(record: object) -> None:
    """Replace the fields of a dataclass by read-only ones."""
    vars(record).update({name: _frozen(value) for name, value in vars(record).items()})


def _frozen(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        # A copy, since the array or the one that it views may be the caller's.
        if value.flags.writeable or (isinstance(value.base, np.ndarray) and value.base.flags["W"]):
            value = value.copy("K")
            value.flags.writeable = False
        return value
    if type(value) in (dict, FrozenDict):
        return FrozenDict({key: _frozen(item) for key, item in value.items()})
    if type(value) in (list, tuple):
        return type(value)(map(_frozen, value))
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(_frozen, value))
    is_record = is_dataclass(value) and value.__dataclass_params__.frozen  # type: ignore[union-attr]
    # A model of the caller's stays as it is.
    if is_record and hasattr(value, "__dict__") and not callable(value):
        freeze(value)
    return value
