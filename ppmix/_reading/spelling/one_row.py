"""From a function that JAX traced on all N rows, the same function of one row.

Every axis of length N is taken for the rows', and is given length 1. What the function reduces
over the data, such as a covariate's mean, keeps the value that it has on all of them. The result
is right only if the rows do not otherwise depend on each other, which the caller must verify.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from copy import copy
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal
from numpyro.distributions import Distribution
from numpyro.distributions.constraints import Constraint
from numpyro.distributions.transforms import Transform

from ppmix.families.records import Array

#: The parameters of JAX's primitives that hold the lengths of axes.
_LENGTHS = ("shape", "new_sizes", "limit_indices", "slice_sizes", "reps")
#: Those that hold the body of a loop.
_BODIES = ("jaxpr", "body_jaxpr", "cond_jaxpr")
_CALLS = ("jit", "closed_call", "checkpoint", "custom_jvp_call")
#: The attributes of NumPyro's distributions that hold lengths.
_SHAPES = ("_batch_shape", "_event_shape")
_SIZES = ("_expanded_sizes", "_interstitial_sizes")

Atom = Any  # a variable of a jaxpr, or a literal
#: By the `id` of an atom, since literals have no hash.
Values = dict[int, Array]


class _Output(NamedTuple):
    """Stands for an array of the result."""

    number: int


class OneRow:
    """`function(inputs)`, which returns distributions, for a single row.

    Args:
        inputs: by key, arrays to trace it with. Those with rows have them on some axis.
        data: the keys of the inputs that keep these values wherever their rows are reduced.
        n: the number of rows, which no other axis has.

    Attributes:
        used: the keys of the inputs that the result is made from.
        constants: the (N, ...) arrays that it is made from besides, which JAX did not see made.
    """

    def __init__(
        self,
        function: Callable[[dict[Any, Array]], object],
        inputs: Mapping[Any, np.ndarray],
        data: Sequence[Hashable],
        n: int,
    ) -> None:
        self.n = n
        traced = jax.make_jaxpr(lambda *arrays: self._outputs(function(dict(zip(inputs, arrays)))))(
            *inputs.values()
        )
        jaxpr = traced.jaxpr
        self._results = jaxpr.outvars
        given = dict(zip(inputs, jaxpr.invars))
        constants = {id(atom): value for atom, value in zip(jaxpr.constvars, traced.consts)}
        whole = constants | {id(given[key]): inputs[key] for key in data}
        reduced = _reduced(_needed(jaxpr.eqns, self._results, {}), whole, n)
        self._equations = _needed(jaxpr.eqns, self._results, reduced)
        operands = (atom for equation in self._equations for atom in equation.invars)
        atoms = {id(atom): atom for atom in (*operands, *self._results)}
        known = constants | reduced | _literals(list(atoms.values()))
        known = {key: value for key, value in known.items() if key in atoms}
        self._inputs = {key: atom for key, atom in given.items() if id(atom) in atoms}
        self._by_row = [atoms[key] for key in known if n in _shape(atoms[key])]
        self._known = {key: value for key, value in known.items() if n not in _shape(atoms[key])}
        self.used = set(self._inputs)
        self.constants = [_compact(rows_first(np.asarray(known[id(a)]), n)) for a in self._by_row]

    def __call__(self, inputs: Mapping[Any, Array], constants: Sequence[Array]) -> Any:
        """With one row's entries of the inputs and of the `constants`."""
        given = [(atom, inputs[key]) for key, atom in self._inputs.items()]
        for atom, entry, whole in zip(self._by_row, constants, self.constants):
            entry_shape = tuple(length for length in _shape(atom) if length != self.n)
            given.append((atom, jnp.broadcast_to(entry.reshape(whole.shape[1:]), entry_shape)))
        values = dict(self._known)
        for atom, value in given:
            shape = shrunk(_shape(atom), self.n)
            values[id(atom)] = jnp.asarray(value, atom.aval.dtype).reshape(shape)
        results = _evaluate(self._equations, values, self._results, self.n)
        return _rebuilt(self.template, lambda output: results[output.number], _Output, self.n)

    def _outputs(self, result: object) -> list[Array]:
        arrays: list[Array] = []

        def taken_out(array: Array) -> _Output:
            arrays.append(array)
            return _Output(len(arrays) - 1)

        self.template = _rebuilt(result, taken_out, jax.Array | np.ndarray, self.n)
        return arrays


def shrunk(shape: Sequence[int], n: int) -> tuple[int, ...]:
    """The shape for one row."""
    return tuple(1 if length == n else length for length in shape)


def rows_first(array: Array, n: int) -> Array:
    axis = array.shape.index(n)
    return array.transpose(axis, *(other for other in range(array.ndim) if other != axis))


def _compact(array: np.ndarray) -> np.ndarray:
    """Without repeats along the other axes, so that a column tiled K times is one at every K."""
    for axis in range(1, array.ndim):
        if (array == array.take([0], axis)).all():
            array = array.take([0], axis)
    return array


def _rebuilt(thing: Any, replaced: Callable[[Any], Any], kind: Any, n: int) -> Any:
    """A copy with the shapes of one row, and with each member of this `kind` replaced.

    A user's distribution need not be a pytree, so this goes by attributes.
    """
    if isinstance(thing, kind):
        return replaced(thing)
    if type(thing) in (list, tuple):
        return type(thing)(_rebuilt(part, replaced, kind, n) for part in thing)
    if not (isinstance(thing, Distribution | Transform | Constraint) and vars(thing)):
        return thing
    new = copy(thing)
    for name, member in vars(new).items():
        if name in _SHAPES:
            vars(new)[name] = shrunk(member, n)
        elif name in _SIZES:
            vars(new)[name] = type(member)(zip(member, shrunk(list(member.values()), n)))
        else:
            vars(new)[name] = _rebuilt(member, replaced, kind, n)
    return new


def _needed(
    equations: Sequence[JaxprEqn], results: Sequence[Atom], known: Values
) -> list[JaxprEqn]:
    """Those that lead from known values to the results."""
    wanted = set(map(id, results))
    kept = []
    for equation in reversed(equations):
        if any(id(atom) in wanted and id(atom) not in known for atom in equation.outvars):
            kept.append(equation)
            wanted.update(map(id, equation.invars))
    return kept[::-1]


def _reduced(equations: list[JaxprEqn], whole: Values, n: int) -> Values:
    """The values that are made from the data alone, by doing away with its rows."""
    of_data = set(whole)
    reduced = []
    for equation in equations:
        if all(id(atom) in of_data or isinstance(atom, Literal) for atom in equation.invars):
            of_data.update(map(id, equation.outvars))
            if _has_rows(equation.invars, n) and not _has_rows(equation.outvars, n):
                reduced += equation.outvars
    values = _evaluate(_needed(equations, reduced, {}), dict(whole), reduced, n=-1)
    return {id(atom): np.asarray(value) for atom, value in zip(reduced, values)}


def _evaluate(
    equations: Sequence[JaxprEqn], values: Values, results: Sequence[Atom], n: int
) -> list[Array]:
    """Run the equations with axes of length 1 in place of those of length n."""

    def read(atom: Atom) -> Array:
        return values.get(id(atom), atom.val) if isinstance(atom, Literal) else values[id(atom)]

    for equation in equations:
        operands = [read(atom) for atom in equation.invars]
        if not _has_rows([*equation.invars, *equation.outvars], n):
            made = _bind(equation, operands, equation.params)
        elif equation.primitive.name in _CALLS:
            made = _call(equation, operands, n)
        else:
            params = {name: _param(name, value, n) for name, value in equation.params.items()}
            made = _bind(equation, operands, params)
        if [np.shape(array) for array in made] != [shrunk(_shape(a), n) for a in equation.outvars]:
            raise ValueError(f"JAX's {equation.primitive.name} does not go row by row.")
        values.update(zip(map(id, equation.outvars), made))
    return [read(atom) for atom in results]


def _param(name: str, value: Any, n: int) -> Any:
    """A primitive's parameter for one row."""
    if name in _LENGTHS:
        return shrunk(value, n)
    if name == "length":
        return shrunk([value], n)[0]
    if name == "branches":
        return tuple(_param("jaxpr", branch, n) for branch in value)
    if name in _BODIES:
        types = [jax.ShapeDtypeStruct(shrunk(a.shape, n), a.dtype) for a in value.in_avals]
        return jax.make_jaxpr(lambda *operands: _run(value, operands, n))(*types)
    return value


def _bind(equation: JaxprEqn, operands: Sequence[Array], params: dict[str, Any]) -> list[Array]:
    primitive = equation.primitive
    made = primitive.bind(*operands, **primitive.get_bind_params(params))
    return made if primitive.multiple_results else [made]


def _call(equation: JaxprEqn, operands: list[Array], n: int) -> list[Array]:
    """A nested function. One with a derivative of its own keeps it: softplus has a kink at 0."""
    body = equation.params.get("call_jaxpr") or equation.params["jaxpr"]
    atoms: Sequence[Atom] = equation.invars
    types = [jax.ShapeDtypeStruct(_shape(atom), atom.aval.dtype) for atom in atoms]
    is_real = all(jnp.issubdtype(one.dtype, jnp.floating) for one in types)
    if equation.primitive.name != "custom_jvp_call" or not is_real:
        return _run(body, operands, n)

    def on_all_rows(primals: list[Array], tangents: list[Array]) -> Any:
        return jax.jvp(lambda *given: _bind(equation, given, equation.params), primals, tangents)

    def derivative(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Any, Any]:
        both = _run(jax.make_jaxpr(on_all_rows)(types, types), [*primals, *tangents], n)
        return both[: len(both) // 2], both[len(both) // 2 :]

    function = jax.custom_jvp(lambda *given: _run(body, given, n))
    function.defjvp(derivative)
    return function(*operands)


def _run(body: ClosedJaxpr, operands: Sequence[Array], n: int) -> list[Array]:
    jaxpr = getattr(body, "jaxpr", body)
    atoms = (*jaxpr.constvars, *jaxpr.invars)
    values = dict(zip(map(id, atoms), (*getattr(body, "consts", ()), *operands)))
    return _evaluate(jaxpr.eqns, values, jaxpr.outvars, n)


def _literals(atoms: Sequence[Atom]) -> Values:
    return {id(atom): atom.val for atom in atoms if isinstance(atom, Literal)}


def _has_rows(atoms: Sequence[Atom], n: int) -> bool:
    return any(n in _shape(atom) for atom in atoms)


def _shape(atom: Atom) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())
