"""Functions that share one compiled program when they differ only in their arrays.

A model closes over its fit's hyper-parameters, so `jax.jit` would compile it again for each fit.
"""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend.core import Jaxpr

from ppmix._reading.autodiff.compiling import QUICK
from ppmix.families.records import Array

#: Arrays, or dicts and tuples of them.
Tree = Any

_T = TypeVar("_T")
_BATCH = 100
_NEEDS_NUMBERS = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)


def with_constants(trace: Callable[[Callable[..., Tree]], _T], function: Callable[..., Tree]) -> _T:
    """`trace(function)`. If it must, JAX first works out such constants as float(jnp.std(x))."""

    def eagerly(*arguments: Tree, **named: Tree) -> Tree:
        with jax.ensure_compile_time_eval():
            return function(*arguments, **named)

    with suppress(*_NEEDS_NUMBERS):
        return trace(function)
    try:
        return trace(eagerly)
    except _NEEDS_NUMBERS as error:
        raise ValueError(
            "JAX cannot trace the model: use jax.numpy on the values of its sites. "
            + str(error).splitlines()[0]
        ) from error


@dataclass(frozen=True)
class _Program:
    """Equal to any other with the same code."""

    digest: object
    output: Any  # the structure of the result
    jaxpr: Jaxpr = field(compare=False)


@partial(jax.tree_util.register_dataclass, data_fields=["constants"], meta_fields=["program"])
@dataclass(frozen=True)
class Traced:
    """A function of arguments of fixed shapes. Pass it to a jitted function as an argument."""

    program: _Program
    constants: list[Array]

    @classmethod
    def of(cls, function: Callable[..., Tree], held: Tree, *example: Tree) -> "Traced":
        """`function(held, ...)`. Numbers that it takes from `held` stay out of the code."""
        closed, result = with_constants(
            lambda given: jax.make_jaxpr(given, return_shape=True)(held, *example), function
        )
        run = jax.jit(partial(jax.core.eval_jaxpr, closed.jaxpr), keep_unused=True)
        code = run.lower(closed.consts, *jax.tree.leaves((held, example))).as_text()
        digest: object = hashlib.sha256(code.encode()).digest()
        if jax.config.values.get("jax_use_simplified_jaxpr_constants"):
            digest = object()  # the jaxpr then holds arrays that its code does not show
        program = _Program(digest, jax.tree.structure(result), closed.jaxpr)
        return cls(program, [*closed.consts, *jax.tree.leaves(held)])

    def __call__(self, *arguments: Tree) -> Tree:
        jaxpr = self.program.jaxpr
        n = len(jaxpr.constvars)
        leaves = (*self.constants[n:], *jax.tree.leaves(arguments))
        results = jax.core.eval_jaxpr(jaxpr, self.constants[:n], *leaves)
        return jax.tree.unflatten(self.program.output, results)

    def at(self, *arguments: Tree) -> Tree:
        """The result, in NumPy arrays."""
        return jax.tree.map(np.array, _call(self, *arguments))

    def each(self, stacked: Tree, *shared: Tree) -> Tree:
        """The results for each first argument along the leading axis, in NumPy arrays."""
        n = len(jax.tree.leaves(stacked)[0])
        # Without shared rows there is little to do for each, and compiling is most of the time.
        run = _map if shared or jax.default_backend() != "cpu" else _quick_map
        parts = []
        for start in range(0, n, _BATCH):
            index = np.minimum(np.arange(start, start + _BATCH), n - 1)
            batch = jax.tree.map(lambda values, index=index: values[index], stacked)
            parts.append(run(self, batch, *shared))
        return jax.tree.map(lambda *values: np.concatenate(values)[:n], *parts)


@jax.jit
def _call(function: Traced, *arguments: Tree) -> Tree:
    return function(*arguments)


def _mapped(function: Traced, stacked: Tree, *shared: Tree) -> Tree:
    return jax.lax.map(lambda one: function(one, *shared), stacked)


_map = jax.jit(_mapped)
_quick_map = jax.jit(_mapped, compiler_options=QUICK)
