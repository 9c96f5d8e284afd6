"""The form of a user's model: which site assigns the rows, and which observe their columns."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.primitives import Messenger

from ppmix._reading.spelling.signature import Call
from ppmix._reading.tracing import (
    EXPECTED_FORM,
    FormError,
    Message,
    check_site,
    check_unweighted,
    explained,
    is_likelihood,
    no_mixture,
    probed,
)
from ppmix.distributions import unwrap

_BINARY = (dist.BernoulliProbs, dist.BernoulliLogits)
_CATEGORICAL = (dist.CategoricalProbs, dist.CategoricalLogits)
_MIXTURES = (dist.MixtureSameFamily, dist.MixtureGeneral)
#: Their density is linear in that of their `base_dist`, as a truncated one's is not.
_LINEAR = (dist.TransformedDistribution, dist.FoldedDistribution)

Sites = dict[str, Message]


class Observed(NamedTuple):
    """An observed site."""

    name: str
    shape: tuple[int, ...]  # of its value
    columns: tuple[int, ...]  # of x, in the order of one row's cells


class Form(NamedTuple):
    """A model at one K that is not canonical as it stands."""

    n_components: int
    assignment: str | None  # the discrete site; None where a mixture distribution is observed
    assignment_shape: tuple[int, ...]
    observed: tuple[Observed, ...]
    free: dict[str, tuple[int, ...]]  # the shape of each latent and param site
    prior: tuple[str, ...]  # those, the factors, and the deterministic sites without rows

    @property
    def name(self) -> str:
        """Of the canonical model's observed site."""
        return self.observed[0].name if len(self.observed) == 1 else self._unused("x")

    def _unused(self, name: str) -> str:
        return self._unused(name + "_") if name in self.prior else name


def constants_evaluated(eagerly: bool) -> AbstractContextManager[None]:
    """Eagerly, JAX compiles each operation on constants, but `float(jnp.std(x))` has a value."""
    return jax.ensure_compile_time_eval() if eagerly else nullcontext()


def survey(call: Call, rows: Mapping[str, np.ndarray], k: int) -> Sites:
    """The sites of one run, for their kinds and shapes: only observed values are computed."""
    for eagerly in (False, True):
        try:
            sites = _abstract_sites(call, rows, k, eagerly)
        except FormError:
            raise
        except Exception as error:  # the run on NumPy values below reports a fault of the model's
            failure = error
            continue
        values = (site["value"] for site in sites.values() if is_likelihood(site))
        if eagerly or is_canonical(sites) or not any(map(_is_traced, values)):
            return sites
    sites = probed(lambda x, k: _Outline(lambda: call(rows, k))(), rows["x"], k, 0, {})
    if not is_canonical(sites):
        with explained(rows["x"], k):
            raise failure
    return sites


def _abstract_sites(call: Call, rows: Mapping[str, np.ndarray], k: int, eagerly: bool) -> Sites:
    sites: Sites = {}

    def run(one: jax.Array, key: jax.Array) -> None:
        def fill(msg: Message) -> jax.Array | None:
            if msg["type"] != "sample" or msg["value"] is not None or _is_discrete(msg):
                return None
            return jnp.broadcast_to(one, _shape_of(msg))

        # The key serves only a `scan`, whose sites are seen when it has run.
        with constants_evaluated(eagerly), handlers.trace() as trace, _Key(key):
            handlers.substitute(_Outline(lambda: call(rows, k)), substitute_fn=fill)()
        sites.update(trace)

    jax.eval_shape(run, 1.0, np.zeros(2, np.uint32))
    return sites


class _Key(Messenger):
    def __init__(self, key: jax.Array) -> None:
        self.key = key
        super().__init__()

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "control_flow":
            msg["kwargs"]["rng_key"] = self.key


class _Outline(Messenger):
    """Put every row in the first component, and stop at a site that ppmix cannot fit."""

    assignment: str | None = None

    def process_message(self, msg: Message) -> None:
        check_site(msg)
        if msg["type"] != "sample":
            return
        if msg.get("_control_flow_done") and (msg["is_observed"] or _is_discrete(msg)):
            raise dependent_rows(msg["name"], "is drawn in a scan")
        if not _is_discrete(msg):
            return
        if self.assignment is not None:
            raise FormError(
                f"Site {msg['name']!r} is a second discrete site, after {self.assignment!r}. Sum "
                f"one of them out, or join them into one assignment. {EXPECTED_FORM}"
            )
        self.assignment = msg["name"]
        msg["value"] = np.zeros(_shape_of(msg), int)


def dependent_rows(site: str, how: str) -> FormError:
    return FormError(
        f"Site {site!r} {how}, so the rows are not independent given their assignments, as in a "
        f"Markov chain. {EXPECTED_FORM}"
    )


def is_canonical(sites: Sites) -> bool:
    """Whether a family can read it as it stands: one observed site, the same for every row."""
    observed = [unwrap(site["fn"]) for site in sites.values() if is_likelihood(site)]
    if len(observed) != 1 or any(map(_is_discrete, sites.values())):
        return False
    return not (isinstance(mixture_in(observed[0]), dist.MixtureGeneral) or observed[0].batch_shape)


def mixture_in(observed: dist.Distribution) -> Any:
    """Unwrapped. A transformed or folded mixture becomes a mixture of such components."""
    outer: Any = unwrap(observed)
    inner = mixture_in(outer.base_dist) if type(outer) in _LINEAR else None
    if not isinstance(inner, _MIXTURES):
        return outer
    components = []
    for certain in np.eye(inner.mixture_size):
        component = copy(outer)
        component.base_dist = copy(inner)
        component.base_dist._mixing_distribution = dist.Categorical(certain)
        components.append(component)
    return dist.MixtureGeneral(inner.mixing_distribution, components)


def size_of(sites: Sites) -> int:
    """The number of components."""
    for site in filter(_is_discrete, sites.values()):
        prior = unwrap(site["fn"])
        if not isinstance(prior, _BINARY + _CATEGORICAL):
            raise FormError(
                f"Site {site['name']!r} is discrete, but a {type(prior).__name__} is no "
                f"assignment, which is Categorical or Bernoulli. {EXPECTED_FORM}"
            )
        return 2 if isinstance(prior, _BINARY) else np.shape(mixing_of(prior)[1])[-1]
    site = next(filter(is_likelihood, sites.values()))
    mixture = mixture_in(site["fn"])
    if isinstance(mixture, _MIXTURES):
        return mixture.mixture_size
    if hasattr(mixture, "component_log_probs"):  # one of ppmix's own
        return np.shape(mixture.weights)[-1] - (getattr(mixture, "noise", None) is not None)
    raise no_mixture(site)


def mixing_of(prior: dist.Distribution) -> tuple[str, Any]:
    """The argument of the `Categorical` that equals an assignment's prior: its name and value."""
    if isinstance(prior, dist.BernoulliProbs):
        return "probs", jnp.stack([1 - prior.probs, prior.probs], -1)
    if isinstance(prior, dist.BernoulliLogits):
        return "logits", jnp.stack([jnp.zeros_like(prior.logits), prior.logits], -1)
    name = "logits" if isinstance(prior, dist.CategoricalLogits) else "probs"
    return name, getattr(prior, name)


def free_shapes(sites: Sites) -> dict[str, tuple[int, ...]]:
    """Of the continuous latents and the params."""
    return {
        name: np.shape(site["value"])
        for name, site in sites.items()
        if site["type"] == "param" or (_is_latent(site) and not _is_discrete(site))
    }


def form_of(sites: Sites, x: np.ndarray) -> Form:
    """After checks that the model is a mixture of independent rows, as far as shapes show it."""
    n = len(x)
    observed = [site for site in sites.values() if is_likelihood(site)]
    assignment = next(filter(_is_discrete, sites.values()), None)
    free = free_shapes(sites)
    if not observed:
        raise _nothing_observed(sites)
    for site in observed:
        check_unweighted(site)
    if by_row := [name for name, shape in free.items() if n in shape]:
        raise FormError(
            f"Site {by_row[0]!r} is a continuous latent for each row, which no family integrates "
            "out. Write the row's marginal in its place, such as a StudentT for a Gamma scale, a "
            "NegativeBinomial2 for a Gamma rate, or a wider Normal for a value measured with "
            f"error. {EXPECTED_FORM}"
        )
    shape: tuple[int, ...] = ()
    if assignment is None:
        _check_one_mixture(observed, x)
    else:
        check_unweighted(assignment)
        shape = np.shape(assignment["value"])
        if n not in shape or prod(shape) != n:
            raise FormError(
                f"Site {assignment['name']!r} is discrete and has shape {shape}, but an assignment "
                f"has one value for each of the {n} rows. {EXPECTED_FORM}"
            )
    prior = tuple(
        name
        for name, site in sites.items()
        if name in free
        or (site["type"] == "sample" and site["is_observed"] and not is_likelihood(site))
        or (site["type"] == "deterministic" and n not in getattr(site["value"], "shape", (n,)))
    )
    name = None if assignment is None else assignment["name"]
    return Form(size_of(sites), name, shape, _columns_observed(observed, x), free, prior)


def _check_one_mixture(observed: list[Message], x: np.ndarray) -> None:
    if len(observed) > 1:
        raise FormError(
            f"The model has several observed sites, {[site['name'] for site in observed]}, and no "
            f"assignment site for them to share. {EXPECTED_FORM}"
        )
    site = observed[0]
    mixture = mixture_in(site["fn"])
    if not isinstance(mixture, _MIXTURES):
        raise no_mixture(site)
    if prod(mixture.event_shape) != x.size // len(x):
        raise _wrong_shape(site, x)


def _columns_observed(sites: list[Message], x: np.ndarray) -> tuple[Observed, ...]:
    """Find each observed column among those of x, which must all be observed, and once."""
    n = len(x)
    left = dict(enumerate(x.reshape(n, -1).T))
    found = []
    for site in sites:
        shape = np.shape(site["value"])
        if n not in shape or _is_traced(site["value"]):
            raise not_x(site["name"])
        if prod(np.broadcast_shapes(site["fn"].shape(), shape)) != prod(shape):
            raise _wrong_shape(site, x)
        columns = []
        for values in np.moveaxis(np.asarray(site["value"]), shape.index(n), -1).reshape(-1, n):
            same = (j for j, cells in left.items() if _is_column(values, cells, site))
            if (j := next(same, None)) is None:
                raise not_x(site["name"])
            columns.append(j)
            del left[j]
        found.append(Observed(site["name"], shape, tuple(columns)))
    if left:
        raise FormError(
            f"The sites {[site.name for site in found]} do not observe column {min(left)} of x. "
            "Observe it, leave it out of x, or pass it as covariates=."
        )
    return tuple(found)


def _is_column(values: np.ndarray, cells: np.ndarray, site: Message) -> bool:
    """They may be in single precision, or cast to integers for a discrete distribution."""
    if values.dtype.kind == "f" or getattr(site["fn"].support, "is_discrete", False):
        with np.errstate(invalid="ignore"):
            cells = cells.astype(values.dtype)
    return np.array_equal(values, cells, equal_nan=True)


def not_x(site: str) -> FormError:
    return FormError(
        f"Site {site!r} observes something other than x or its columns, each once. Transform the "
        "rows before the fit; known classes are labels=, and other values of a row are columns "
        f"of x or covariates=. {EXPECTED_FORM}"
    )


def _wrong_shape(site: Message, x: np.ndarray) -> FormError:
    return FormError(
        f"Site {site['name']!r} has shape {site['fn'].shape()}, but x has shape {x.shape}. A row "
        f"is one event: give components over several columns .to_event(1). {EXPECTED_FORM}"
    )


def _nothing_observed(sites: Sites) -> FormError:
    factors = [name for name, site in sites.items() if site.get("is_observed")]
    hint = " Pass obs=x."
    if factors:
        hint = (
            f" If the factor {factors[-1]!r} is the likelihood, with the components summed by "
            "logsumexp, ppmix cannot see them in it."
        )
    return FormError(f"The model has no observed site.{hint} {EXPECTED_FORM}")


def _is_latent(site: Message) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def _is_discrete(site: Message) -> bool:
    return _is_latent(site) and site["fn"].support.is_discrete


def _is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def _shape_of(site: Message) -> tuple[int, ...]:
    return site["fn"].shape(site["kwargs"].get("sample_shape", ()))
