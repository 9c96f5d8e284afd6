"""The likelihood of one row under each component, whatever the model's spelling."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers

from ppmix._reading.spelling.form import Form, Sites, constants_evaluated, mixing_of, mixture_in
from ppmix._reading.spelling.one_row import OneRow, shrunk
from ppmix._reading.spelling.signature import Call
from ppmix.distributions import unwrap
from ppmix.families.records import Array

Arrays = Mapping[str, Array]
#: In `Method.traced`, the assignments.
ASSIGNMENT = "z"


class Method(NamedTuple):
    """How far JAX can follow a model. NumPy's functions and indexing need actual values."""

    traced: frozenset[str]  # of "x", the extras and the assignments
    eagerly: bool  # see `constants_evaluated`


class Part(NamedTuple):
    """What one observed site is under one component, or under `width` of them at once."""

    distribution: dist.Distribution
    shape: tuple[int, ...]  # in which it takes the site's value
    columns: tuple[int, ...]
    width: int

    @property
    def full_shape(self) -> tuple[int, ...]:
        return np.broadcast_shapes(self.distribution.shape(), self.shape)

    def cells(self, row: Array) -> Array:
        """Its value in a (d,) row."""
        is_all = self.columns == tuple(range(len(row)))
        return (row if is_all else row[np.array(self.columns)]).reshape(self.shape)


class ByGroup(NamedTuple):
    """A constant of the rows that is the same throughout each group."""

    table: np.ndarray  # (G, ...)


#: A row's entry of a constant: the extra that has it, its group's, or the one that all rows share.
Entry = str | ByGroup | np.ndarray


class Source(NamedTuple):
    """A user's model at one K, with the rows that it is read on."""

    call: Call
    rows: Mapping[str, np.ndarray]  # "x" and the extras
    k: int
    form: Form

    @property
    def n(self) -> int:
        return len(self.rows["x"])

    def run(self, values: Arrays, rows: Arrays, z: Array, eagerly: bool) -> Sites:
        """The sites at these values. `rows` replace some of its own."""
        data = dict(values)
        if self.form.assignment is not None:
            data[self.form.assignment] = z.reshape(self.form.assignment_shape)
        with (
            constants_evaluated(eagerly),
            handlers.trace() as sites,
            handlers.substitute(data=data),
        ):
            self.call({**self.rows, **rows}, self.k)
        return sites

    def distributions(self, sites: Sites) -> tuple[Any, list[Any]]:
        """The assignment's prior as `mixing_of` gives it, and the observed distributions."""
        observed = [sites[site.name]["fn"] for site in self.form.observed]
        if self.form.assignment is not None:
            return mixing_of(unwrap(sites[self.form.assignment]["fn"])), list(map(unwrap, observed))
        mixture = mixture_in(observed[0])
        return mixing_of(mixture.mixing_distribution), [mixture]

    def parts(self, observed: list[Any], n: int) -> list[list[Part]]:
        """For each batch of components, its observed sites; for n = N rows, or for 1."""
        sites = self.form.observed
        shapes = [site.shape if n == self.n else shrunk(site.shape, self.n) for site in sites]
        if self.form.assignment is not None:
            each = zip(observed, shapes, sites)
            return [[Part(one, shape, site.columns, 1) for one, shape, site in each]]
        mixture = observed[0]
        shape = shapes[0]
        columns = sites[0].columns
        if isinstance(mixture, dist.MixtureGeneral):
            return [[Part(unwrap(c), shape, columns, 1)] for c in mixture.component_distributions]
        axis = len(shape) - mixture.event_dim
        shape = (*shape[:axis], 1, *shape[axis:])
        return [
            [Part(unwrap(mixture.component_distribution), shape, columns, mixture.mixture_size)]
        ]


class RowLikelihood:
    """The model's likelihood as a function of its sites' values and of one row's entries.

    Attributes:
        is_indexed: whether the assignments index NumPy arrays, so each component is traced apart.
        constants: the (N, ...) arrays that the model closes over, or makes where JAX cannot follow.
        entries: for each of those, where a row has its entry. The caller sets them.
    """

    def __init__(self, source: Source, method: Method) -> None:
        self.source = source
        self.method = method
        self.is_indexed = source.form.assignment is not None and ASSIGNMENT not in method.traced
        self._functions = [
            self._traced(j) for j in range(source.form.n_components if self.is_indexed else 1)
        ]
        self.constants = [array for function in self._functions for array in function.constants]
        self.entries: list[Entry] = []

    @property
    def needs(self) -> set[str]:
        """The entries of a row that its distribution depends on; "x" is among them if it does."""
        used = {key for function in self._functions for key in function.used}
        own = {entry for entry in self.entries if isinstance(entry, str)}
        by_group = {"groups" for entry in self.entries if isinstance(entry, ByGroup)}
        return (used & set(self.source.rows)) | own | by_group

    @property
    def outline(self) -> list[Part]:
        """The parts of all components, without their arrays."""
        observed = self._functions[0].template[1]
        return [part for parts in self.source.parts(observed, 1) for part in parts]

    def mixing(self, values: Arrays, row: Arrays) -> dict[str, Array]:
        """The (K,) argument of the assignment's `Categorical`, by its name."""
        name, value = self._declared(0, values, row, 0)[0]
        return {name: jnp.reshape(value, -1)}

    def each(self, function: Callable[[list[Part]], Any], values: Arrays, row: Arrays) -> Any:
        """The (width, ...) arrays that `function` makes of components' sites, as (K, ...)."""

        def made(index: int, z: Array) -> list[Any]:
            observed = self._declared(index, values, row, z)[1]
            return [function(parts) for parts in self.source.parts(observed, 1)]

        if ASSIGNMENT in self.method.traced:
            stacked = jax.vmap(lambda z: made(0, z)[0])(np.arange(self.source.form.n_components))
            return jax.tree.map(lambda array: array[:, 0], stacked)
        batches = [batch for j in range(len(self._functions)) for batch in made(j, j)]
        return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *batches)

    def _declared(self, index: int, values: Arrays, row: Arrays, z: Array) -> Any:
        first = sum(len(function.constants) for function in self._functions[:index])
        entries = self.entries[first : first + len(self._functions[index].constants)]
        inputs = {("site", name): value for name, value in values.items()} | {**row, ASSIGNMENT: z}
        return self._functions[index](inputs, [_looked_up(entry, row) for entry in entries])

    def _traced(self, j: int) -> OneRow:
        source = self.source
        free = source.form.free
        data = [name for name in source.rows if name in self.method.traced]
        assigned = np.full(source.n, j)
        inputs: dict[Any, np.ndarray] = {("site", name): np.ones(free[name]) for name in free}
        inputs |= {name: source.rows[name] for name in data}
        if ASSIGNMENT in self.method.traced:
            inputs[ASSIGNMENT] = assigned

        def declared(inputs: dict[Any, Array]) -> tuple[Any, list[Any]]:
            values = {name: inputs["site", name] for name in free}
            rows = {name: inputs[name] for name in data}
            z = inputs.get(ASSIGNMENT, assigned)
            return source.distributions(source.run(values, rows, z, self.method.eagerly))

        return OneRow(declared, inputs, data, source.n)


def _looked_up(entry: Entry, row: Arrays) -> Array:
    if isinstance(entry, ByGroup):
        return jnp.asarray(entry.table)[row["groups"].reshape(())]
    return row[entry] if isinstance(entry, str) else entry
