"""Checks on the options that users pass."""

from numbers import Integral
from typing import Any

import numpy as np


def is_option(value: object, option: str) -> bool:
    return isinstance(value, str) and value == option


def check_choice(name: str, value: Any, choices: tuple[object, ...]) -> None:
    if np.ndim(value) or value not in choices:
        raise ValueError(f"{name} must be one of {choices}, not {value!r}.")


def check_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")


def check_numbers(name: str, value: Any, low: float = -np.inf, inclusive: bool = False) -> None:
    numbers = np.asarray(value)
    if numbers.dtype.kind not in "fiu":
        raise TypeError(f"{name} must be numeric, not {value!r}.")
    if not (np.isfinite(numbers) & (numbers >= low if inclusive else numbers > low)).all():
        bound = "" if np.isinf(low) else f" and {'at least' if inclusive else 'above'} {low:g}"
        raise ValueError(f"{name} must be finite{bound}, not {value!r}.")


def check_level(level: Any) -> None:
    check_numbers("level", level, low=0)
    if np.ndim(level) or level >= 1:
        raise ValueError(f"level must be one number between 0 and 1, such as 0.9, not {level!r}.")


def as_proportions(weights: object, k: int) -> np.ndarray:
    """(k,) shares that sum to 1, from "equal" or from k numbers."""
    given = np.ones(k) if is_option(weights, "equal") else np.asarray(weights)
    is_numbers = given.shape == (k,) and given.dtype.kind in "fiu"
    if not (is_numbers and (given >= 0).all() and 0 < given.sum() < np.inf):
        raise ValueError(f"weights must be 'equal' or {k} numbers, none negative, not {weights!r}.")
    return given / given.sum()
