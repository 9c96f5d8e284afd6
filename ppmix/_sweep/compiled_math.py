"""The `xp` of compiled programs: jax.numpy, with a faster logarithm and exponential.

Both end on a division, which keeps XLA from computing them again for each use of the result.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import bitcast_convert_type as as_bits_of

#: XLA's matrix product is fastest on a multiple of this many columns.
TILE = 8 if jax.__version_info__ >= (0, 11) else 4
_ONE, _ROOT_HALF, _TWO_TO_52 = np.array([1, 0.5**0.5, 2.0**52]).view(np.int64).tolist()
# ln 2 in two parts, the first so short that its multiples are exact.
_LN2_HEAD = 0.693145751953125
_LN2_TAIL = 1.42860682030941723212e-6


def __getattr__(name: str) -> object:
    return getattr(jnp, name)


def log(x: jax.Array) -> jax.Array:
    """To a few units in the last place. XLA's own calls the C library for each number."""
    x = jnp.asarray(x, jnp.float64)
    # x = 2^exponent * m, with m between the roots of 1/2 and 2.
    bits = as_bits_of(x, jnp.int64) + (_ONE - _ROOT_HALF)
    exponent = as_bits_of((bits >> 52) | _TWO_TO_52, jnp.float64) - (2.0**52 + 1023)
    m = as_bits_of((bits & (2**52 - 1)) + _ROOT_HALF, jnp.float64)
    s = (m - 1) / (m + 1)
    series: jax.Array | float = 2 / 19  # ln m = 2 artanh s
    for power in range(17, 0, -2):
        series = series * (s * s) + 2 / power
    special = jnp.where(x == 0, -np.inf, jnp.where(x > 0, x, np.nan))
    scaled = exponent * np.log(2) * (m + 1) + (m - 1) * series
    return jnp.where((x > 0) & (x < np.inf), scaled, special) / (m + 1)


def exp(x: jax.Array) -> jax.Array:
    """To a few units in the last place. It is 0 below -708.8, and infinite above 709.4."""
    x = jnp.asarray(x, jnp.float64)
    x = jnp.where(x < -709, -709, jnp.where(x > 710, 710, x))
    n = jnp.floor(x * (1 / np.log(2)) + 0.5)
    r = (x - n * _LN2_HEAD) - n * _LN2_TAIL
    # e^x = 2^n e^r, and the (6, 6) Pade approximant of e^r is (even + odd) / (even - odd).
    z = r * r
    odd = r * (1 / 2 + z * (1 / 66 + z * (1 / 15840)))
    even = 1 + z * (5 / 44 + z * (1 / 792 + z * (1 / 665280)))
    power = as_bits_of(as_bits_of(n + (2.0**52 + 1023), jnp.int64) << 52, jnp.float64)
    return (even + odd) * power / (even - odd)
