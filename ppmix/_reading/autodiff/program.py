"""The programs of the autodiff route, for one model at one K. Each compiles on its first run."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import copy
from functools import cached_property
from math import prod
from threading import Lock
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.distributions import constraints

from ppmix._reading.autodiff.compiling import compiled
from ppmix._reading.autodiff.outline import Outline
from ppmix._reading.general.newton import Evaluation
from ppmix._reading.general.sites import Placed, Slot, log_densities, split
from ppmix._reading.tracing import Message, ModelFn
from ppmix._util.isolation import jax_settings
from ppmix.data.rows import Rows
from ppmix.distributions import Grouped, Mixture, unwrap
from ppmix.families.autodiff.records import NO_DENSITY, Extras
from ppmix.families.records import Array

#: A program takes a fixed number of rows: that of the sample, or this many for a long chunk.
LONG = 8192
_SHORTEST = 128
# Above this many cells for all the components, a program repays a thorough compilation.
_MOST_QUICK_CELLS = 60_000
# How far from the start, in every coordinate, a row is tried before it counts as impossible.
_FAR = (0.0, 3.0, -3.0, 10.0, -10.0, 25.0)


class ModelProgram:
    """The prior and the likelihood as functions of a point, which holds the slots end to end.

    Args:
        cell_shape: of one row, as the model takes it.
        sample: rows like those to be fitted; None for a loaded fit, which only predicts.
    """

    def __init__(
        self,
        model: ModelFn,
        k: int,
        outline: Outline,
        slots: tuple[Slot, ...],
        cell_shape: tuple[int, ...],
        sample: Rows | None,
    ) -> None:
        self.model = model
        self.k = k
        self.outline = outline
        self.slots = slots
        self.cell_shape = cell_shape
        self.sample = sample
        self.site = outline.observed
        self.size = sum(prod(slot.free_shape) for slot in slots)
        self.start = np.zeros(self.size)  # until the prior's mode is known
        n = 4 * _SHORTEST if sample is None else len(sample)
        self._short = -(-n // _SHORTEST) * _SHORTEST
        self._programs: dict[tuple[Any, ...], Callable[..., Any]] = {}
        self._lock = Lock()

    @property
    def trial_points(self) -> np.ndarray:
        return self.start + np.array(_FAR)[:, None]

    def log_joint(self, point: np.ndarray, x: np.ndarray, extras: Extras) -> np.ndarray:
        pieces = [
            self._run(self._log_joint, point, *rows)[:, :n] for _, n, rows in self._cut(x, extras)
        ]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis=1)

    def gradient(
        self, point: np.ndarray, x: np.ndarray, extras: Extras, weight: np.ndarray
    ) -> np.ndarray:
        total = np.zeros(self.size)
        for start, n, rows in self._cut(x, extras):
            padded = np.zeros((len(weight), len(rows[0])))
            padded[:, :n] = weight[:, start : start + n]
            with np.errstate(all="ignore"):
                total += self._run(self._gradient, point, *rows, padded)
        return total

    def prior(self, points: np.ndarray, with_jacobian: bool) -> Evaluation:
        """ln prior at (n, P) points, with the (n, ...) values of the sites, end to end.

        Args:
            with_jacobian: make it a density of the latents' coordinates, not of the sites.
        """
        program, jacobian = self._prior_program, np.float64(with_jacobian)
        with jax_settings():
            found = np.array([np.asarray(program(p, *self._stub, jacobian)) for p in points])
        return Evaluation(found[:, 0], found[:, 1 : 1 + self.size], found[:, 1 + self.size :])

    def site_values(self, points: np.ndarray) -> dict[str, np.ndarray]:
        """Averaged over (n, P) points."""
        flat = self.prior(points, with_jacobian=False).features.mean(0)
        pieces = split(flat, (slot.site.shape for slot in self.slots))
        return {slot.site.name: piece for slot, piece in zip(self.slots, pieces)}

    def draw(self, point: np.ndarray, extras: Extras, z: np.ndarray, seed: int) -> np.ndarray:
        pieces = []
        for start, n, rows in self._cut(self._blank(len(z)), extras):
            try:
                each = self._run(self._draws, point, *rows, np.array([seed, start], np.uint32))
            except NotImplementedError as error:
                raise ValueError(f"The likelihood at site {self.site!r} draws no rows.") from error
            pieces.append(each[np.arange(n), z[start : start + n]])
        return np.concatenate(pieces)

    def weights(self, point: np.ndarray, extras: Extras, n: int) -> np.ndarray:
        pieces = []
        for _, used, rows in self._cut(self._blank(n), extras):
            piece = self._run(self._weights, point, *rows)
            if len(piece) == 1:
                return piece
            pieces.append(piece[:used])
        return np.concatenate(pieces)

    def row_means(self, point: np.ndarray, extras: Extras, n: int) -> np.ndarray | None:
        pieces = []
        for _, used, rows in self._cut(self._blank(n), extras):
            found = self._run(self._moments, point, *rows)
            if (means := found.get("row_means", found.get("means"))) is None:
                return None
            pieces.append(np.broadcast_to(means[:used], (used, *means.shape[1:])))
        return np.concatenate(pieces)

    def _blank(self, n: int) -> np.ndarray:
        """In place of rows that are yet to be drawn."""
        return np.ones((n, prod(self.cell_shape)))

    def moments(self, point: np.ndarray, rows: Rows) -> dict[str, np.ndarray]:
        """Whichever of these the mixture has, for all the rows at once or for each.

        They are (n, K, d) "means" and "variances", and (n, K, d, d) "covariances".
        """
        ((_, n, padded),) = self._cut(rows.x, rows.extras)
        return {name: v[:n] for name, v in self._run(self._moments, point, *padded).items()}

    def _cut(self, x: np.ndarray, extras: Extras) -> Iterator[tuple[int, int, tuple[Any, ...]]]:
        """Pieces of a program's length: the first row, how many count, and the padded arrays."""
        length = LONG if len(x) >= LONG else self._short
        for start in range(0, len(x), length):
            part = slice(start, start + length)
            given = {name: _padded(values[part], length) for name, values in extras.items()}
            yield start, len(x[part]), (_padded(x[part], length), given)

    def _run(self, function: Callable[..., Any], point: np.ndarray, *arguments: Any) -> Any:
        x, extras = arguments[:2]
        key = (function.__name__, len(x), *((n, v.shape, v.dtype) for n, v in extras.items()))
        if key not in self._programs:
            is_quick = len(x) < LONG and x.size * self.k <= _MOST_QUICK_CELLS
            with self._lock:
                if key not in self._programs:
                    self._programs[key] = compiled(function, point, *arguments, quick=is_quick)
        with jax_settings():
            return jax.tree.map(np.asarray, self._programs[key](point, *arguments))

    @cached_property
    def _stub(self) -> tuple[np.ndarray, Extras]:
        """The prior is the same on any rows."""
        assert self.sample is not None
        one = self.sample.take(np.arange(1))
        return one.x, one.extras

    @cached_property
    def _prior_program(self) -> Callable[..., Any]:
        return compiled(self._prior, self.start, *self._stub, np.float64(1))

    # What is traced

    def _sites(self, point: Array, x: Array, extras: Extras) -> tuple[Placed, dict[str, Message]]:
        placed = Placed(self.slots, point, {}, centre=np.zeros(self.size))
        with numpyro.handlers.trace() as sites, placed:
            self.model(x.reshape(len(x), *self.cell_shape), self.k, **extras)
        return placed, sites

    def _mixture(self, point: Array, x: Array, extras: Extras) -> Any:
        return unwrap(self._sites(point, x, extras)[1][self.site]["fn"])

    def _prior(self, point: Array, x: Array, extras: Extras, jacobian: Array) -> Array:
        def density(point: Array) -> tuple[Array, list[Array]]:
            placed, sites = self._sites(point, x, extras)
            latents = [slot.site.name for slot in self.slots if not slot.is_param]
            total = sum(log_densities(sites, sites.keys() - {self.site}).values(), jnp.zeros(()))
            total += jacobian * sum(placed.log_jacobians[name] for name in latents)
            return total, [jnp.ravel(placed.values[slot.site.name]) for slot in self.slots]

        (value, values), gradient = jax.value_and_grad(density, has_aux=True)(point)
        return jnp.concatenate([value[None], gradient, *values])

    def _log_joint(self, point: Array, x: Array, extras: Extras) -> Array:
        mixture = self._mixture(point, x, extras)
        value = x.reshape(len(x), *mixture.event_shape)
        logits = _log_joint(mixture, value)
        is_possible = (logits > NO_DENSITY) & (logits < np.inf)
        # NumPyro continues a density past the ends of its support.
        if mixture.support is not None and not constraints.is_dependent(mixture.support):
            is_inside = mixture.support(value[:, None])
            is_possible &= is_inside | jnp.isnan(x).any(1, keepdims=True)
        return jnp.where(is_possible, logits, NO_DENSITY).T

    def _gradient(self, point: Array, x: Array, extras: Extras, weight: Array) -> Array:
        def logits(point: Array) -> Array:
            mixture = self._mixture(point, x, extras)
            return _log_joint(mixture, x.reshape(len(x), *mixture.event_shape))

        return jax.vjp(logits, point)[1](weight.T)[0]

    def _draws(self, point: Array, x: Array, extras: Extras, seed: Array) -> Array:
        """(n, K, d) a row from each component."""
        mixture = self._mixture(point, x, extras)
        key = jax.random.wrap_key_data(seed, impl="threefry2x32")
        if hasattr(mixture, "component_sample"):
            each = mixture.component_sample(key, () if mixture.batch_shape else (len(x),))
            return each.reshape(len(x), self.k, -1).astype(float)

        # ppmix's own mixtures have `weights`, or wrap a `mixture` that has.
        def alone(weights: Array) -> Array:
            one = copy(getattr(mixture, "mixture", mixture))
            one.weights = weights
            return one.sample(key, () if one.batch_shape else (len(x),)).reshape(x.shape)

        one_hot = jnp.eye(jnp.shape(mixture.weights)[-1])[: self.k]
        return jax.lax.map(alone, one_hot).swapaxes(0, 1).astype(float)

    def _weights(self, point: Array, x: Array, extras: Extras) -> Array:
        mixture = self._mixture(point, x, extras)
        is_ours = hasattr(mixture, "weights")
        return jnp.atleast_2d(mixture.weights if is_ours else mixture.mixing_distribution.probs)

    def _moments(self, point: Array, x: Array, extras: Extras) -> dict[str, Array]:
        mixture = self._mixture(point, x, extras)
        mixture = mixture.mixture if isinstance(mixture, Grouped) else mixture
        d = x.shape[1]
        event_shape = tuple(mixture.event_shape)

        def moment(values: Array) -> Array:
            leading = jnp.shape(values)[: jnp.ndim(values) - len(event_shape)][:-1]
            return jnp.broadcast_to(values, (*leading, self.k, *event_shape)).reshape(-1, self.k, d)

        def matrices() -> Array:
            values = unwrap(mixture.component_distribution).covariance_matrix
            shape = (*values.shape[:-3], self.k, d, d)
            return jnp.broadcast_to(values, shape).reshape(-1, self.k, d, d)

        ways = {
            "means": lambda: moment(mixture.component_mean),
            "row_means": lambda: moment(mixture.row_means),
            "variances": lambda: moment(mixture.component_variance),
            "covariances": matrices,
        }
        if type(mixture) is Mixture and mixture.df is None:
            root = mixture.recorded_tril
            return {"means": moment(mixture.means), "covariances": (root @ root.mT)[None]}
        found = {}
        for name, way in ways.items():
            with suppress(AttributeError, NotImplementedError):
                found[name] = way()
        # A vector's cells may depend on each other in ways that its variances do not tell.
        part: Any = getattr(mixture, "component_distribution", None)
        while hasattr(part, "base_dist") and part.event_dim:
            part = part.base_dist
        if d > 1 and getattr(part, "event_dim", 0):
            found.pop("variances", None)
        return found


def _log_joint(mixture: Any, value: Array) -> Array:
    """(n, C). The cells are floats, with which NumPyro cannot index."""
    try:
        return mixture.component_log_probs(value)
    except (TypeError, ValueError):
        if not mixture.support.is_discrete:
            raise
        return mixture.component_log_probs(value.astype(int))


def _padded(values: np.ndarray, length: int) -> np.ndarray:
    """With the last row repeated."""
    if len(values) == length:
        return values
    padded = np.empty((length, *values.shape[1:]), values.dtype)
    padded[: len(values)] = values
    padded[len(values) :] = values[-1]
    return padded
