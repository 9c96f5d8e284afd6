"""The `xp` of compiled programs: jax.numpy, with a logarithm that XLA can vectorise."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.lax import bitcast_convert_type as as_bits_of

_ONE, _ROOT_HALF, _TWO_TO_52 = np.array([1, 0.5**0.5, 2.0**52]).view(np.int64).tolist()


def __getattr__(name: str) -> Any:
    return getattr(jnp, name)


def log(x: Any) -> Any:
    """To two units in the last place. XLA's own calls the C library for each number."""
    x = jnp.asarray(x, jnp.float64)
    # x = 2^exponent * m, with m between the roots of 1/2 and 2.
    bits = as_bits_of(x, jnp.int64) + (_ONE - _ROOT_HALF)
    exponent = as_bits_of((bits >> 52) | _TWO_TO_52, jnp.float64) - (2.0**52 + 1023)
    m = as_bits_of((bits & (2**52 - 1)) + _ROOT_HALF, jnp.float64)
    s = (m - 1) / (m + 1)
    series: Any = 2 / 19  # ln m = 2 artanh s
    for power in range(17, 0, -2):
        series = series * (s * s) + 2 / power
    special = jnp.where(x == 0, -np.inf, jnp.where(x > 0, x, np.nan))
    scaled = exponent * np.log(2) * (m + 1) + (m - 1) * series
    # Ending on a division keeps XLA from computing all of this again for each use of the result.
    return jnp.where((x > 0) & (x < np.inf), scaled, special) / (m + 1)
