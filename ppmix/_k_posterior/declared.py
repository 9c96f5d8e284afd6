"""A fitted model at other K's. Use all of this under `scoped`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.distributions import biject_to
from numpyro.primitives import Messenger

from ppmix._fitted.declaration import Declaration
from ppmix._k_posterior.partitions import WeightPrior
from ppmix._k_posterior.record import CannotSampleError
from ppmix._reading.autodiff.compiling import compiled
from ppmix._reading.general.sites import Slot, log_densities
from ppmix._reading.supports import support_of
from ppmix._reading.tracing import Message, is_factor, sites_of
from ppmix.data.rows import Rows
from ppmix.distributions import unwrap
from ppmix.families.records import Array
from ppmix.guides import Site

# Weights that the model fixes at 1 / K are the limit of a Dirichlet.
_EQUAL_WEIGHTS = 1e7
_BLOCK_CELLS = 6000  # points x cells in each call: enough to outweigh its overhead
_FEW_CELLS = 50  # on no more, compiling takes longer than running


class Layout(NamedTuple):
    """The model's sites at one K."""

    latents: dict[str, Slot]
    params: dict[str, tuple[int, ...]]  # their shapes
    weights: str | None  # the latent with a Dirichlet prior on one entry for each weight


@dataclass(frozen=True, eq=False)
class Declared:
    """The model with its params held, and the rows to score."""

    declaration: Declaration
    rows: Rows
    params: dict[str, np.ndarray]
    _layouts: dict[int, Layout] = field(default_factory=dict)

    @property
    def n_noise(self) -> int:
        return 0 if self.declaration.guide.observation.noise is None else 1

    def run(self, k: int, kind: Array, *around: Messenger) -> tuple[dict[str, Message], Array]:
        """The prior's sites, and (N, k) ln p(row, component) with any noise in a further column.

        The handlers give the latents their values. If a narrowing was learned, the k components
        take those of the fit's components `kind`.
        """
        params: dict[str, Array] = dict(self.params)
        for name in self._narrowings:
            params[name] = jnp.asarray(params[name])[kind]
        mixtures = []

        def model() -> None:
            mixtures.append(self.declaration.mixture(params, self.rows.x, self.rows.extras, k)[1])

        for handler in around:
            handler.fn = model
            model = handler
        sites = handlers.trace(model).get_trace()
        x = self.rows.x if mixtures[0].event_shape else self.rows.x[:, 0]
        return sites, mixtures[0].component_log_probs(x)

    @property
    def factorises_rows(self) -> bool:
        """Whether each row may need a matrix of its own to be factorised."""
        return "errors" in self.rows.extras or bool(np.isnan(self.rows.x).any())

    def batched(self, function: Callable[..., Any], reads_rows: bool = True) -> Callable[..., Any]:
        """The function mapped over the first axis of NumPy arrays, with one compilation."""
        is_light = not reads_rows or self.rows.x.size <= _FEW_CELLS
        width = int(np.clip(_BLOCK_CELLS // self.rows.x.size, 16, 128))

        def whole(*arrays: Array) -> Any:
            if self.factorises_rows:
                # Factorising very many matrices in one call can deadlock XLA on a CPU.
                return jax.lax.map(lambda one: function(*one), arrays)
            return jax.vmap(function)(*arrays)

        block = lazily_compiled(whole, quick=is_light)

        def mapped(*arrays: np.ndarray) -> Any:
            size = len(arrays[0])
            blocks = np.arange(-(-size // width) * width).reshape(-1, width) % size
            # One call at a time, for the same reason.
            parts = [jax.tree.map(np.asarray, block(*(a[i] for a in arrays))) for i in blocks]
            return jax.tree.map(lambda *each: np.concatenate(each)[:size], *parts)

        return mapped

    @property
    def fitted_k(self) -> int:
        return self.declaration.n_components

    @property
    def n_kinds(self) -> int:
        """How many of the fit's components a component may take its narrowing from."""
        return self.fitted_k if self._narrowings else 1

    @property
    def shared_params(self) -> dict[str, np.ndarray]:
        """All but the narrowings."""
        return {name: v for name, v in self.params.items() if name not in self._narrowings}

    @cached_property
    def _narrowings(self) -> set[str]:
        """The sites of those that were learned. Any other param must serve every K as it is."""
        guide = self.declaration.guide
        learned = guide.params().keys()
        names = {f.learned["narrowing"].site for f in guide.factors if "narrowing" in f.learned}
        for name in learned - names:
            if self.layout(2).params.get(name) != self.layout(3).params.get(name):
                raise CannotSampleError(f"its param {name!r} was learned for one K only")
        return learned & names

    def layout(self, k: int) -> Layout:
        if k not in self._layouts:
            jax.eval_shape(lambda fill: self._layouts.update({k: self._read(k, fill)[0]}), 1.0)
        return self._layouts[k]

    def weight_prior(self, most: int) -> WeightPrior:
        """Read at each K up to `most`, and twice, in case it depends on a latent."""
        n_noise = self.n_noise

        def tables(fill: Array) -> list[tuple[Array, Array]]:
            return [self._read(k, fill)[1:] for k in range(1, most + 1)]

        read = lazily_compiled(tables)
        first, second = (jax.device_get(read(fill)) for fill in (0.25, 0.5))
        if not all(map(np.allclose, jax.tree.leaves(first), jax.tree.leaves(second))):
            raise CannotSampleError("the prior of its weights depends on a latent site")
        by_k = [concentration for concentration, _ in first]
        if not all(np.allclose(a[: len(a) - n_noise], a[0], rtol=1e-9, atol=0) for a in by_k):
            raise CannotSampleError("the prior of its weights does not treat the components alike")
        return WeightPrior(
            np.array([a[0] for a in by_k], float),
            np.array([a[-1] for a in by_k], float) if n_noise else None,
            np.array([log_factor for _, log_factor in first], float),
        )

    def _read(self, k: int, fill: Array) -> tuple[Layout, Array, Array]:
        """With the weights' concentration and the sum of the factors. Every latent is `fill`."""

        def filled(site: Message) -> Any:
            if site["type"] == "param" and site["name"] in self.params:
                held = self.params[site["name"]]
                return held if np.shape(held) == np.shape(site["args"][0]) else None
            if is_latent(site):
                shape = site["fn"].shape(site["kwargs"].get("sample_shape", ()))
                return jnp.broadcast_to(fill, shape)

        declaration = self.declaration
        handler = handlers.substitute(substitute_fn=filled)
        try:
            sites = sites_of(declaration.function, declaration.x, k, handler)
        except (AssertionError, IndexError, TypeError, ValueError) as error:
            raise CannotSampleError(f"the model does not run at K = {k}") from error
        size = k + self.n_noise
        latents = {name: _slot(site) for name, site in sites.items() if is_latent(site)}
        priors = {n: unwrap(sites[n]["fn"]) for n, s in latents.items() if s.site.shape == (size,)}
        weights = next((n for n, prior in priors.items() if type(prior) is dist.Dirichlet), None)
        concentration = priors[weights].concentration if weights else np.full(size, _EQUAL_WEIGHTS)
        factors = [n for n, site in sites.items() if site["type"] == "sample" and is_factor(site)]
        params = {n: jnp.shape(s["value"]) for n, s in sites.items() if s["type"] == "param"}
        return Layout(latents, params, weights), concentration, log_density(sites, factors)


def lazily_compiled(function: Callable[..., Any], quick: bool = True) -> Callable[..., Any]:
    """Compiled for the arguments of its first call, whose shapes all later ones must have."""
    program: Callable[..., Any] | None = None

    def call(*arrays: Array) -> Any:
        nonlocal program
        program = program or compiled(function, *arrays, quick=quick)
        return program(*arrays)

    return call


def is_latent(site: Message) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def log_density(sites: dict[str, Message], names: Iterable[str]) -> Array:
    """The sum over these sites."""
    return sum(log_densities(sites, set(names)).values(), 0.0)


def coordinates(sites: dict[str, Message], slots: Iterable[Slot]) -> Array:
    """The unconstrained coordinates of these sites' values, end to end."""
    chosen = (sites[slot.site.name] for slot in slots)
    pieces = [biject_to(support_of(site)).inv(site["value"]).ravel() for site in chosen]
    return jnp.concatenate([jnp.zeros(0), *pieces])


def _slot(site: Message) -> Slot:
    shape = jnp.shape(site["value"])
    free_shape = tuple(biject_to(support_of(site)).inverse_shape(shape))
    return Slot(Site(site["name"], shape, site["fn"].event_dim), free_shape, False, ())
