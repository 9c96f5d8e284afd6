"""The coordinates of a model at one K: which component each belongs to, and where to start."""

from math import prod
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to, constraints

from ppmix._reading.angles import log_window, wrapped
from ppmix._reading.autodiff import ascent
from ppmix._reading.autodiff.program import ModelProgram
from ppmix._reading.general.newton import Arrow, Evaluation
from ppmix._reading.general.program import MOST_ENTRIES, Layout
from ppmix._reading.general.symmetry import Pieces, Symmetry
from ppmix._reading.supports import base_constraint
from ppmix._util.isolation import scoped
from ppmix.families.autodiff.records import NO_DENSITY

_N_WATCHED = 64  # rows, by which the model's structure is seen
_FIRST_SD = 0.1
_N_SMOOTHING_PAIRS = 3


class _Watched(NamedTuple):
    log_prior: np.ndarray
    values: np.ndarray
    of_mixture: tuple[np.ndarray, ...]


class Space:
    """A vector here holds the params, the coordinates that components share, then each one's own.

    Attributes:
        index, place: a program's point[index] is such a vector, and vector[place] the point.
        n_own: how many coordinates each component has to itself.
        start, start_root: near the prior's mode, with a narrow spread.
    """

    def __init__(self, program: ModelProgram, has_noise: bool, n_each: int | None) -> None:
        assert program.sample is not None
        self.program = program
        self.k = k = program.k
        self._n_weights = k + 1 if has_noise else k
        n = len(program.sample)
        self._rows = program.sample.take(np.linspace(0, n - 1, min(n, _N_WATCHED)).astype(int))
        rng = np.random.default_rng(0)
        jitter = rng.uniform(0.1, 0.6, program.size) * rng.choice([-1, 1], program.size)
        is_param = self._each([slot.is_param for slot in program.slots]) > 0
        params = program.outline.params
        names = [slot.site.name for slot in program.slots]
        first = self._each([self._free(n, params[n]) if n in params else 0.0 for n in names])
        if not np.isfinite(first).all():
            raise ValueError(f"Start the params {list(params)} strictly inside their constraints.")

        reached = self._reached(first + jitter, rng)
        is_own = (reached.sum(0) == 1) & ~is_param
        owned = [np.flatnonzero(row & is_own) for row in reached]
        self.n_params = int(is_param.sum())
        self.n_own = min(map(len, owned))
        own = np.concatenate([columns[: self.n_own] for columns in owned])
        shared = np.setdiff1d(np.flatnonzero(~is_param), own)
        self._check_size(len(shared))
        self.index = np.concatenate([np.flatnonzero(is_param), shared, own])
        self.place = np.argsort(self.index)
        self._is_angle = self._each([n in program.outline.angles for n in names])[self.index] > 0
        self.has_hyperprior = bool((~reached.any(0)).any())

        self._signs = rng.choice([-1.0, 1.0], (_N_SMOOTHING_PAIRS, program.size))

        self.start_root = Arrow.diagonal(np.full(program.size, _FIRST_SD), k, self.n_own)
        centre, width = self._typical((first + np.where(is_param, 0, jitter / 10))[self.index])
        # Equal components could be a pole of a repulsive prior.
        self.start = centre + width * jitter[self.index] / 100
        program.start = self.start[self.place]

        n_latent = program.size - self.n_params
        self.n_each = n_each or max(round((n_latent - self._n_weights + 1) / k), 1)
        n_tied = k * self.n_each + self._n_weights - 1 - n_latent
        generic = (centre + width * jitter[self.index] / 2)[self.place]
        symmetry = Symmetry(program.slots, generic, reached, self._watched, self._free)
        self.layout = Layout(
            program.slots, self.place, {}, symmetry.is_exchangeable(), n_tied, self.has_hyperprior
        )
        if not self.layout.is_exchangeable:
            self.layout = self.layout._replace(kinds=symmetry.kinds(), n_sorted=symmetry.n_sorted())

    def prior(self, vectors: np.ndarray, with_jacobian: bool) -> Evaluation:
        found = self.program.prior(vectors[:, self.place], with_jacobian)
        return found._replace(gradients=found.gradients[:, self.index])

    def unwound(self, vector: np.ndarray) -> np.ndarray:
        """The same values of the sites, without the whole turns that a step may give an angle."""
        return np.where(self._is_angle, wrapped(vector), vector)

    def recentring(self, vectors: np.ndarray, centre: np.ndarray) -> np.ndarray:
        """(n,) what `prior` gains when the angles' windows move from 0 to this centre."""
        u = vectors[:, self._is_angle]
        return (log_window(np, u - centre[self._is_angle]) - log_window(np, u)).sum(1)

    def smoothed_prior(self, vector: np.ndarray, root: Arrow) -> tuple[float, np.ndarray]:
        """ln prior of the coordinates, and its gradient, as the search for VB climbs them.

        A hyper-prior's scale would shrink onto components that are alike, and take them with it.
        So such a prior is averaged over the guide's spread, as it is in the bound.
        """
        offsets = np.zeros((1, len(vector)))
        if self.has_hyperprior:
            offsets = root.times(self._signs)
            offsets[:, : self.n_params] = 0
            offsets = np.concatenate([offsets, -offsets])
        found = self.prior(vector + offsets, with_jacobian=True)
        return found.values.mean(), found.gradients.mean(0)

    def _typical(self, first: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The prior's mode and spread, which put a start on the data's scale. Params stay."""
        is_free = np.arange(len(first)) >= self.n_params
        if self.program.outline.has_flat_prior:
            return first, 1.0 * is_free

        def slope(vector: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = self.smoothed_prior(vector, self.start_root)
            return value, gradient * is_free

        def probed(vector: np.ndarray, probes: np.ndarray) -> np.ndarray:
            return np.array([slope(np.where(is_free, probe, vector))[1] for probe in probes])

        with np.errstate(all="ignore"):
            found = ascent.summit(slope, probed, first, self.start_root, steps=12)
        width = np.minimum(found.root.row_norms(), np.maximum(np.abs(found.point), 1))
        return np.where(is_free, found.point, first), width * is_free

    def _reached(self, point: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """(K, P) the coordinates that move each component's density or weight."""
        x, extras = self._rows.x, self._rows.extras
        is_possible = self.program.log_joint(point, x, extras) > NO_DENSITY
        weight = is_possible * rng.uniform(1, 2, is_possible.shape)
        alone = np.eye(self._n_weights)[: self.k, :, None]
        return np.array([self.program.gradient(point, x, extras, weight * j) != 0 for j in alone])

    def _watched(self, pieces: Pieces) -> _Watched:
        point = self._each(pieces)
        prior = self.program.prior(point[None], with_jacobian=False)
        logits = self.program.log_joint(point, self._rows.x, self._rows.extras)[: self.k]
        logits = np.where(logits > NO_DENSITY, logits, -np.inf)
        return _Watched(prior.values, prior.features[0], (logits,))

    def _each(self, per_slot: list) -> np.ndarray:
        """A program's point, filled with a number or an array for each slot."""
        slots = self.program.slots
        full = [np.broadcast_to(v, slot.free_shape).ravel() for v, slot in zip(per_slot, slots)]
        return np.concatenate([np.zeros(0), *full])

    def _free(self, name: str, value: np.ndarray) -> np.ndarray:
        """The coordinates of a site's value. JAX would compile each step of a simplex's."""
        if name in self.program.outline.angles:
            return value - self.program.outline.angles[name]
        support = self.program.outline.supports[name]
        if base_constraint(support) is constraints.simplex:
            rest = np.cumsum(value[..., :0:-1], axis=-1)[..., ::-1]
            return np.log(value[..., :-1] / rest * np.arange(value.shape[-1] - 1, 0, -1))
        with scoped():
            return np.asarray(biject_to(support).inv(jnp.asarray(value)))

    def _check_size(self, n_shared: int) -> None:
        if self.k * self.n_own * (self.n_own + n_shared) + n_shared**2 > MOST_ENTRIES:
            largest = max(self.program.slots, key=lambda slot: prod(slot.free_shape))
            raise ValueError(
                f"The model's {self.program.size:,} parameters, most of them at site "
                f"{largest.site.name!r}, are too many for the autodiff route: K x (parameters of a "
                f"component)^2 may be {MOST_ENTRIES:,}. Use fewer columns, or a built-in model."
            )
