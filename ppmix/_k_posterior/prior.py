"""The prior on K."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np

#: The weight of each K. None is uniform.
KPrior = Callable[[int], float] | Mapping[int, float] | None

# Richardson and Green's. With no end, a uniform prior would leave the posterior improper.
UNIFORM_UP_TO = 30
_ASKED_UP_TO = 100


def sampled_range(prior: KPrior, fitted_k: int, n_rows: int, ceiling: int | None) -> range:
    """The K's that a sampler may visit: from 1 to the last that has any weight."""
    if prior is None:
        most = max(min(UNIFORM_UP_TO, n_rows), min(2 * fitted_k, n_rows), fitted_k)
    else:
        most = max(_ASKED_UP_TO, 2 * fitted_k)
    ks = range(1, min(most, ceiling or most) + 1)
    return ks[: np.flatnonzero(log_weights(prior, ks) > -np.inf)[-1] + 1]


def log_weights(prior: KPrior, ks: range) -> np.ndarray:
    """ln of the prior's weight for each K."""
    weight = np.array(list(_weights(prior, ks)), dtype=float)
    if not (np.isfinite(weight).all() and weight.min() >= 0 and weight.any()):
        raise ValueError(
            f"prior must be finite, not negative, and above 0 for a K from {ks[0]} to {ks[-1]}."
        )
    with np.errstate(divide="ignore"):
        return np.log(weight)


def _weights(prior: KPrior, ks: range) -> Iterable[float]:
    if prior is None:
        return (1.0 for _ in ks)
    if isinstance(prior, Mapping):
        return (prior.get(k, 0) for k in ks)
    if callable(prior):
        return (float(prior(k)) for k in ks)
    raise TypeError(f"prior must be a function of K or a dict {{K: weight}}, not {prior!r:.60}.")
