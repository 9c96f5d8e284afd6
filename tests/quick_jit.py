"""Compile without optimising, for programs that run once."""

from functools import partial

import jax
import numpy as np

_OPTIONS = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):
    _OPTIONS["xla_cpu_use_fusion_emitters"] = False
quickly_jit = partial(jax.jit, compiler_options=_OPTIONS)


def average(function, draws=2000):
    """The mean of a function of a random key, and its standard error."""
    with jax.enable_x64(True):
        keys = jax.random.split(jax.random.PRNGKey(0), draws)
        values = np.asarray(quickly_jit(partial(jax.lax.map, function))(keys))
    return values.mean(), values.std() / np.sqrt(draws)
