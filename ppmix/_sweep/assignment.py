"""How an objective shares a row out among the components."""

from collections.abc import Callable

from ppmix.families.records import Array, Namespace

#: `assign(xp, logits, parameter)` maps (K, rows) log joint densities to the responsibilities, the
#: weights of the statistics and each row's value. `xp` is numpy or jax.numpy. Define it once, at
#: the top of a module: the pass is compiled for each new function.
Assign = Callable[[Namespace, Array, Array], tuple[Array, Array, Array]]


def soft_assign(
    xp: Namespace, logits: Array, parameter: Array = None
) -> tuple[Array, Array, Array]:
    """The E-step of EM and VB: the softmax twice, and each row's log-sum-exp."""
    top = logits.max(0)
    # Subnormal numbers would slow every product that follows.
    scaled = xp.exp(xp.maximum(logits - top, -300.0))
    total = scaled.sum(0)
    responsibility = scaled * (1 / total)
    return responsibility, responsibility, top + xp.log(total)
