"""How far a stored number may be from the true one, to judge by its digits."""

from typing import NamedTuple

import numpy as np

#: Relative errors: of a few steps of arithmetic in float32, and in float64 or 15 printed digits.
SINGLE = 4 * float(np.finfo(np.float32).eps)
ARITHMETIC = 64 * float(np.finfo(np.float64).eps)
_DECIMALS = range(13)
_SIGNIFICANT = range(6, 15)


class Digits(NamedTuple):
    """How each of d columns was stored. Arrays are (d,)."""

    relative: np.ndarray  # the error of its floating-point type
    decimals: np.ndarray  # to which it was printed; infinite if it was not
    significant: np.ndarray  # likewise

    @classmethod
    def of(cls, x: np.ndarray) -> "Digits":
        """From (n, d) rows with no missing cell."""
        # Small whole numbers fit in float32 without having been rounded to it.
        exact = _are_whole(x) & (np.abs(x).max(0) < 2**24)
        relative = np.where(is_single(x).all(0) & ~exact, SINGLE, ARITHMETIC)
        mantissa = x / _leading_place(x)
        decimals, significant = np.full((2, x.shape[1]), np.inf)
        for n in reversed(_DECIMALS):
            decimals[_are_whole(x * 10.0**n)] = n
        for n in reversed(_SIGNIFICANT):
            significant[_are_whole(mantissa * 10.0 ** (n - 1))] = n
        return cls(relative, decimals, significant)

    def printing_error(self, x: np.ndarray) -> np.ndarray:
        """(n, d) half of each cell's last printed place."""
        return (
            np.maximum(10.0**-self.decimals, _leading_place(x) * 10 ** (1 - self.significant)) / 2
        )


def is_single(x: np.ndarray) -> np.ndarray:
    """Whether float32 holds each cell."""
    with np.errstate(over="ignore"):
        return (x.astype(np.float32) == x) | np.isnan(x)


def _leading_place(x: np.ndarray) -> np.ndarray:
    return 10 ** np.floor(np.log10(np.maximum(np.abs(x), 1e-300)))


def _are_whole(x: np.ndarray) -> np.ndarray:
    return (np.abs(x - x.round()) <= 1e-15 * np.abs(x)).all(0)
