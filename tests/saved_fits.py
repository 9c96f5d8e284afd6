"""One fit of each kind that a file has to hold."""

import datetime
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from support import blobs, with_holes

from ppmix import models
from ppmix.guides import Factor

X, Z = blobs(120)
LABELS = [[("a", 1), datetime.date(2020, 1, 2), 2.5][j] if i % 3 else None for i, j in enumerate(Z)]
WEIGHTS = 1.0 + np.arange(120) % 4


def observe(x, weights, means, precisions):
    components = dist.MultivariateNormal(means, precision_matrix=precisions)
    with numpyro.plate("rows", len(x)):
        numpyro.sample("x", dist.MixtureSameFamily(dist.Categorical(weights), components), obs=x)


def normal_wishart(k, centre, scatter):
    with numpyro.plate("components", k):
        precisions = numpyro.sample("T", dist.Wishart(4.0, rate_matrix=scatter))
        prior = dist.MultivariateNormal(centre, precision_matrix=0.1 * precisions)
        return numpyro.sample("mu", prior), precisions


def conjugate(x, k, centre=np.mean, concentration=1.0):
    weights = numpyro.sample("w", dist.Dirichlet(np.full(k, concentration)))
    observe(x, weights, *normal_wishart(k, centre(x, 0), np.cov(x.T) / 10))


def equal_weights(x, k):
    observe(x, np.full(k, 1 / k), *normal_wishart(k, np.zeros(2), np.eye(2)))


def general(x, k, rate=1.0):
    concentration = numpyro.sample("a", dist.Gamma(2.0, rate))
    weights = numpyro.sample("w", dist.Dirichlet(concentration * np.ones(k)))
    observe(x, weights, *normal_wishart(k, np.zeros(2), np.eye(2)))


def fixed_weights(x, k):
    observe(x, np.array([0.2, 0.3, 0.5]), *normal_wishart(k, np.zeros(2), np.eye(2)))


class Held(NamedTuple):
    weights: np.ndarray


@dataclass(frozen=True, eq=False, kw_only=True)
class FixedWeights(Factor):
    """A user's factor, which tests register for as long as they need it."""

    roles = ("weights",)
    weights: np.ndarray
    is_exchangeable = False

    @classmethod
    def recognise(cls, trace):
        return cls(weights=trace.weights)

    def posterior(self, stats):
        return replace(self, q=Held(self.weights))

    def expected(self):
        return {"weight": self.q.weights, "log_weight": np.log(self.q.weights)}

    def penalty(self):
        return 0.0

    def values(self):
        return {}

    def sample(self):
        pass


#: The arguments of `ppmix.fit`, with `n_components=3`.
KINDS = {
    "default": {"x": X},
    "student-t": {"x": with_holes(X), "model": models.student_t(noise=True)},
    "fixed-df": {"x": X, "model": models.student_t(5, covariance="diag"), "objective": "map"},
    "sticks": {"x": X[:, :1].round(), "model": models.dnw(weights="stick_breaking")},
    "given-prior": {"x": X, "model": models.dnw(mean=[1, 2], scatter=np.eye(2), covariance="tied")},
    "byy": {"x": {"u": X[:, 0], 7: X[:, 1], ("a", True): X.sum(1)}, "objective": "byy"},
    "mml": {"x": X, "model": models.jeffreys(), "objective": "mml"},
    "labels": {"x": X, "labels": LABELS, "sample_weight": WEIGHTS},
    "own-conjugate": {"x": X, "model": conjugate},
    "own-equal-weights": {"x": X, "model": equal_weights},
    "own-general": {"x": X, "model": general},
    "own-factor": {"x": X, "model": fixed_weights},
}

_TIGHT = np.vstack([X, [20, 20] + X[:30] / 300, [[-999, 3]]])
_CORNERS, _CORNER = blobs(120, [[0, 0], [9, 0], [9, 9], [0, 9]])

#: The arguments of the fits that hold what format 2 added, with K found.
NEW_IN_FORMAT_2 = {
    "narrowing-noise": {"x": _TIGHT, "model": models.dnw(noise=True)},
    "copies-total": {"x": np.column_stack([X, X.sum(1)])[np.r_[:120, [0] * 30]]},
    "sampling-weights": {"x": X, "sample_weight": WEIGHTS / 3},
    "rounded-byy": {"x": with_holes(X.round()), "objective": "byy"},
    "class-components": {"x": _CORNERS, "labels": _CORNER % 2},
    "own-family": {"x": np.round(X + 4).clip(0)},
}


def counts_by_autodiff(x, k, covariates):
    weights = numpyro.sample("w", dist.Dirichlet(np.ones(k)))
    levels = numpyro.sample("level", dist.Normal(1, 2).expand([k]).to_event(1))
    slope = numpyro.sample("slope", dist.Normal(0, 1))
    components = dist.Poisson(jnp.exp(levels + slope * covariates[:, None]))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("x", dist.MixtureSameFamily(dist.Categorical(weights), components), obs=x)


# Made without a generator, whose numbers might change between releases of NumPy.
_WAVE = np.sin(np.arange(120.0) ** 2)
_TEXT = np.array(["red", "green", "blue"])[np.where(_WAVE > 0.9, 0, Z)]
_COUNTS = np.round(np.exp(1 + 1.5 * Z + _WAVE / 2))
_AMOUNTS = np.where(np.arange(120) % 5 < 2, 0, np.exp(_WAVE + X[:, 1] / 8))

#: Those of the fits that hold what format 3 added, with `n_components=3`.
NEW_IN_FORMAT_3 = {
    "kinds": {
        "x": {"size": X[:, 0], "colour": _TEXT, "visits": _COUNTS, "spent": _AMOUNTS},
        "model": models.dnw(kinds={"visits": "count"}, noise=True),
    },
    "groups": {"x": X, "groups": _TEXT},
    "lines-errors": {
        "x": X + _WAVE[:, None],
        "covariates": {"dose": _WAVE, "arm": np.array(["a", "b"])[np.arange(120) % 2]},
        "errors": np.tile(0.4 + _WAVE[::-1, None] / 4, 2),
    },
    "autodiff": {"x": _COUNTS, "model": counts_by_autodiff, "covariates": _WAVE},
}

_WAVES = np.sin(np.outer(np.arange(120.0) ** 2, [2, 3, 5, 7]))
_WIDE = 8 * Z[:, None] + _WAVES / 2 + np.cos(np.arange(120.0) ** 3)[:, None]

#: Likewise for format 4.
NEW_IN_FORMAT_4 = {
    "factor-lines-errors": {
        "x": _WIDE + _WAVE[:, None],
        "model": models.dnw(covariance="factor", rank=1),
        "covariates": _WAVE,
        "errors": np.full(_WIDE.shape, 0.1),
    },
    "factor-tied": {"x": _WIDE, "model": models.dnw(covariance="tied_factor", rank=1)},
    "factor-tied-lines": {
        "x": _WIDE + _WAVE[:, None],
        "model": models.dnw(covariance="tied_factor", rank=1),
        "covariates": _WAVE,
    },
    "group-sticks": {"x": X, "model": models.dnw(weights="stick_breaking"), "groups": _TEXT},
}
