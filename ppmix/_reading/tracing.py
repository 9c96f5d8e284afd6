"""Run a model at made-up values of its sites, and check the form of its likelihood."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from traceback import walk_tb
from typing import Any, NamedTuple

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints
from numpyro.primitives import Messenger

from ppmix._reading.supports import base_constraint, support_of
from ppmix._util.isolation import scoped
from ppmix.distributions import unwrap
from ppmix.families import Elliptical, Family
from ppmix.families.abilities import Ellipsoids, required
from ppmix.families.base import Likelihood, read
from ppmix.guides import Factor
from ppmix.guides.trace import Latent, Site, Trace

ModelFn = Callable[..., Any]
#: NumPyro's record of one site.
Message = dict[str, Any]

EXPECTED_FORM = """
ppmix fits mixtures whose rows are independent, given the parameters and one assignment each.
Observe x as a dist.MixtureSameFamily or a dist.Mixture of any components, or draw the assignment:
    with numpyro.plate("rows", len(x)):
        z = numpyro.sample("z", dist.Categorical(weights))
        numpyro.sample("x", dist.Normal(means[z], scales[z]), obs=x)"""


class FormError(ValueError):
    """A model that is no mixture of the kind that ppmix fits."""


class Param(NamedTuple):
    value: np.ndarray
    constraint: constraints.Constraint


class Run(NamedTuple):
    """Everything that one run of a model showed."""

    trace: Trace
    observation: Family
    params: dict[str, Param]
    others: tuple[str, ...]  # factors, and latent sites whose density is scaled or masked
    sites: dict[str, Site]  # of every latent and param, as are the next two
    values: dict[str, np.ndarray]
    supports: dict[str, constraints.Constraint]
    messages: dict[str, Message]  # of every site

    @property
    def elliptical(self) -> Elliptical:
        return required(self.observation, Ellipsoids, "The general route")

    @property
    def roles(self) -> tuple[str, ...]:
        return ("weights", *self.observation.roles_in(self.trace.parameters))


def accounted(*factors: Factor) -> set[str]:
    """The latent and param sites that these factors fit."""
    latents = {site.name for factor in factors for site in factor.sites}
    return latents | {how.site for factor in factors for how in factor.learned.values()}


def same_leaves(one: object, other: object) -> bool:
    """Whether two pytrees have one structure and equal arrays."""
    ours, form = jax.tree.flatten(one)
    theirs, other_form = jax.tree.flatten(other)
    if form != other_form:  # type: ignore[operator]
        return False
    return all(np.array_equal(a, b, equal_nan=True) for a, b in zip(ours, theirs))


def parts_of(distribution: dist.Distribution) -> Iterator[dist.Distribution]:
    """A distribution, and all those that it is built from."""
    yield distribution
    for member in list(vars(distribution).values()):
        for part in member if isinstance(member, list) else [member]:
            if isinstance(part, dist.Distribution):
                yield from parts_of(part)


def is_factor(site: Message) -> bool:
    return isinstance(unwrap(site["fn"]), dist.Unit)


def is_likelihood(site: Message) -> bool:
    return site["type"] == "sample" and site["is_observed"] and not is_factor(site)


def run_model(
    model: ModelFn, x: np.ndarray, k: int, probe: int, values: dict[str, Any] | None = None
) -> Run:
    """Run the model without sampling. Each `probe` has its own values; `values` replace some."""
    with scoped():
        sites = probed(model, x, k, probe, values or {})
        name, likelihood = _likelihood(sites, x, k)
        free = {
            name: site
            for name, site in sites.items()
            if site["type"] == "param" or (site["type"] == "sample" and not site["is_observed"])
        }
        values = {name: np.asarray(site["value"], dtype=float) for name, site in free.items()}
        supports = {name: support_of(site) for name, site in free.items()}
        params = {n: Param(values[n], supports[n]) for n in free if free[n]["type"] == "param"}
        shapes = {
            n: Site(n, values[n].shape, getattr(site["fn"], "event_dim", 0))
            for n, site in free.items()
        }
        samples = {n: site for n, site in sites.items() if site["type"] == "sample" and n != name}
        others = tuple(n for n, s in samples.items() if s["is_observed"] or _is_reweighted(s))
        latents = tuple(
            Latent(shapes[n], _prior(site), values[n])
            for n, site in samples.items()
            if n not in others
        )
    weights = np.asarray(likelihood.weights, dtype=float)
    for part, value in ({"weights": weights} | likelihood.parameters).items():
        if value is not None and np.isnan(value).any():
            raise ValueError(f"The {part} at site {name!r} are NaN at the start. Check the priors.")
    trace = Trace(latents, weights, k, likelihood.parameters)
    return Run(trace, likelihood.family, params, others, shapes, values, supports, sites)


def probed(
    model: ModelFn, x: np.ndarray, k: int, probe: int, values: dict[str, Any]
) -> dict[str, Message]:
    """The sites of one run at made-up values, or at the given ones."""
    with explained(x, k):
        try:
            return sites_of(model, x, k, _Probe(probe, values, np.asarray))
        except AttributeError:
            # NumPy values compile nothing, but lack `.at`.
            return sites_of(model, x, k, _Probe(probe, values, jax.numpy.asarray))


@contextmanager
def explained(x: np.ndarray, k: int) -> Iterator[None]:
    """Say what a model was given, if it fails in code other than ours."""
    try:
        yield
    except (AssertionError, IndexError, TypeError, ValueError) as error:
        *_, (frame, _) = walk_tb(error.__traceback__)
        is_ours = frame.f_globals.get("__name__", "").startswith("ppmix.")
        if is_ours and isinstance(error, ValueError):
            raise
        advice = (
            "Size every prior by n_components, or pass fit the one n_components that the model is "
            "written for."
        )
        if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
            advice = "JAX must follow the latent sites: compute with them in jax.numpy."
        elif "ParameterFreeConstraint" in str(error):
            advice = "NumPyro's mixtures refuse such components, but an assignment site takes any."
        raise (TypeError if isinstance(error, TypeError) else ValueError)(
            f"The model failed for x of shape {x.shape} and n_components={k}: {error}\n"
            f"{advice} {EXPECTED_FORM}"
        ) from error


def sites_of(model: ModelFn, x: np.ndarray, k: int, handler: Messenger) -> dict[str, Message]:
    """The sites of one run, with the values that a handler gives them."""
    with numpyro.handlers.trace() as sites, handler:
        model(x, k)
    return sites


def _is_reweighted(site: Message) -> bool:
    return site["scale"] is not None or isinstance(unwrap(site["fn"]), dist.MaskedDistribution)


def check_site(site: Message) -> None:
    """Refuse a plate or a param that ppmix cannot honour."""
    if site["type"] == "plate" and site["value"] is None:
        raise FormError(
            f"Plate {site['name']!r} subsamples, which ppmix does not honour. Remove "
            f"subsample_size; every sweep reads all rows. {EXPECTED_FORM}"
        )
    if site["type"] == "param" and (not site["args"] or site["args"][0] is None):
        raise FormError(f"Give the param {site['name']!r} an array or number to start from.")


def check_unweighted(site: Message) -> None:
    """Refuse a site of the rows whose density is scaled or masked."""
    if _is_reweighted(site):
        raise FormError(
            f"Site {site['name']!r} is scaled or masked, which ppmix does not honour. Pass "
            f"sample_weight= to fit, and NaN for missing cells. {EXPECTED_FORM}"
        )


def no_mixture(site: Message) -> FormError:
    """The error for an observed site whose components ppmix cannot tell apart."""
    observed = unwrap(site["fn"])
    fault = "which is no mixture, and no site assigns the rows to components"
    if hasattr(observed, "component_log_probs"):
        fault = "which only a built-in model may have for each row"
    return FormError(
        f"Site {site['name']!r} is a {type(observed).__name__}, {fault}. {EXPECTED_FORM}"
    )


def check_weights(name: str, weights: np.ndarray) -> None:
    """Refuse (..., K) weights that are no probabilities."""
    if (abs(weights.sum(-1) - 1) > 1e-5).any() or weights.min() < 0:
        raise FormError(
            f"The weights at site {name!r} must be positive and sum to 1. Divide them by their "
            "sum, or pass logits= to Categorical."
        )


class _Probe(Messenger):
    """Gives each site its entry in `values`, or else a made-up one."""

    def __init__(self, probe: int, values: dict[str, Any], convert: Callable[[Any], Any]) -> None:
        self.rng = np.random.default_rng(probe)
        self.values = values
        self.convert = convert
        # A wide range of sizes shows up a jitter or a clip.
        self.size = (1.0, 1e-2, 1e2)[probe % 3]
        super().__init__()

    def process_message(self, msg: Message) -> None:
        check_site(msg)
        if msg["type"] == "sample" and msg["value"] is None:
            if msg["fn"].support.is_discrete:
                raise FormError(f"Site {msg['name']!r} is discrete, which no prior may be.")
            shape = msg["fn"].shape(msg["kwargs"].get("sample_shape", ()))
            msg["value"] = self.convert(made_up(support_of(msg), shape, self.rng, self.size))
        if msg["type"] in ("sample", "param") and msg["name"] in self.values:
            msg["value"] = self.convert(self.values[msg["name"]])


def made_up(
    support: constraints.Constraint, shape: tuple[int, ...], rng: np.random.Generator, size: float
) -> Any:
    """A generic point of a support; on NumPy for those of the conjugate priors."""
    base = base_constraint(support)
    if base is constraints.real:
        return rng.standard_normal(shape)
    if base is constraints.positive:
        return size * rng.uniform(0.5, 2, shape)
    if base is constraints.unit_interval:
        return rng.uniform(0.1, 0.6, shape)
    if base is constraints.simplex:
        return rng.dirichlet(np.full(shape[-1], 5.0), shape[:-1])
    if base is constraints.positive_definite:
        root = rng.standard_normal(shape) / np.sqrt(shape[-1])
        return size * (root @ root.mT + np.eye(shape[-1]))
    if base in (constraints.corr_cholesky, constraints.corr_matrix):
        matrix = made_up(constraints.positive_definite, shape, rng, 1)
        scale = np.sqrt(matrix.diagonal(axis1=-2, axis2=-1))
        matrix = matrix / scale[..., None] / scale[..., None, :]
        return matrix if base is constraints.corr_matrix else np.linalg.cholesky(matrix)
    transform = dist.biject_to(support)
    return transform(rng.uniform(-1, 1, transform.inverse_shape(shape)))


def _likelihood(sites: dict[str, Message], x: np.ndarray, k: int) -> tuple[str, Likelihood]:
    """The name of the observed site and its mixture, after checks of their form."""
    observed = [site for site in sites.values() if is_likelihood(site)]
    if len(observed) != 1:
        names = [site["name"] for site in observed]
        found = f"several observed sites, {names}" if names else "no observed site"
        raise ValueError(f"The model has {found}. {EXPECTED_FORM}")
    site = observed[0]
    name = site["name"]
    check_unweighted(site)
    mixture = read(unwrap(site["fn"]))
    if mixture is None:
        raise no_mixture(site)
    if mixture.n_components != k:
        raise ValueError(
            f"The model ignores n_components: asked for {k}, site {name!r} has "
            f"{mixture.n_components} components. Size every prior by n_components."
        )
    value = site["value"]
    same = value is x or (
        np.size(value) == x.size and np.array_equal(np.reshape(value, x.shape), x, equal_nan=True)
    )
    if not same:
        raise ValueError(
            f"Site {name!r} observes something other than x. Transform the rows before the fit, "
            f"and pass obs=x. {EXPECTED_FORM}"
        )
    n_terms = np.prod(np.broadcast_shapes(site["fn"].shape(), np.shape(value)))
    if mixture.family.n_columns != x.size // len(x) or n_terms != x.size:
        raise ValueError(
            f"Site {name!r} has shape {site['fn'].shape()}, but x has shape {x.shape}. "
            + EXPECTED_FORM
        )
    weights = np.asarray(mixture.weights, dtype=float)
    if weights.shape != (k if mixture.family.noise is None else k + 1,):
        raise ValueError(f"Site {name!r} has {weights.size} weights for {k} components.")
    check_weights(name, weights)
    return name, mixture


def _prior(site: Message) -> dist.Distribution:
    prior = unwrap(site["fn"])
    if any(np.isnan(leaf).any() for leaf in jax.tree.leaves(prior)):
        raise ValueError(
            f"The prior at site {site['name']!r} is NaN at the start. Check that its scales are "
            "positive and, if it is computed from x, that it allows for missing cells."
        )
    return prior
