"""p(K | x) from the scores of the search, with an allowance for its luck.

A search ends at a local optimum, so the step in `path` from one K to the next is off by an error e.
The evidence is close to concave about its peak, so a bend upwards is a sign of such errors. With D
the second differences of the scores near the top, or 0 where they are below a few nats, and
independent errors of variance s^2,

    s^2 = mean D^2        p(K | x) ~ prior(K) E softmax(score + the running sum of e)

Clean clusters have a smooth path, and then this is the plain softmax.
"""

from collections.abc import Mapping

import numpy as np
from scipy.special import log_softmax, logsumexp, softmax

from ppmix._k_posterior.prior import KPrior, log_weights

# Further below the best, in nats, a trial was stopped early or lacks a whole cluster.
_NEAR = 100.0
_BEYOND = 2  # K's past an end of the path that still has mass
_NO_MASS = 20.0  # nats below the best
_PAIRS = 2000
_OWN_BEND = 3.0  # nats; the bound itself bends this much, where spare components fall empty


def from_bound(
    path: Mapping[int, float], prior: KPrior, allowed: range, rng: np.random.Generator
) -> tuple[dict[int, float], float]:
    """`{K: probability}` without gaps, and s in nats."""
    tried = np.array(sorted(path))
    scores = np.array([path[k] for k in tried])
    scores = np.interp(np.arange(tried[0], tried[-1] + 1), tried, scores - scores.max())
    spread = _roughness(scores)
    below = _continued(scores[::-1], tried[0] - allowed[0])[::-1]
    above = _continued(scores, allowed[-1] - tried[-1])
    scores = np.r_[below, scores, above]
    ks = range(tried[0] - len(below), tried[-1] + len(above) + 1)
    errors = spread * rng.standard_normal((_PAIRS, len(ks))).cumsum(1)
    log_evidence = logsumexp(log_softmax(scores + np.r_[errors, -errors], axis=1), axis=0)
    chances = softmax(log_weights(prior, ks) + log_evidence)
    return dict(zip(ks, chances.tolist())), spread


def _roughness(scores: np.ndarray) -> float:
    """s, from the scores of consecutive K's, of which the best is 0."""
    is_near = scores > -_NEAR
    bends = np.diff(scores, 2)[is_near[:-2] & is_near[1:-1] & is_near[2:]]
    errors = np.where(bends > _OWN_BEND, bends, 0)
    return float(np.sqrt(np.mean(errors**2))) if len(errors) else 0.0


def _continued(scores: np.ndarray, room: int) -> np.ndarray:
    """The scores past the last, if that has mass: the last step goes on, if it is a fall."""
    if len(scores) < 2 or not -_NO_MASS < scores[-1] < scores[-2]:
        return np.zeros(0)
    return scores[-1] + (scores[-1] - scores[-2]) * np.arange(1, min(room, _BEYOND) + 1)
