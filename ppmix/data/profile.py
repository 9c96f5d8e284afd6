"""How covariates and errors are distributed in each component: a summary that holds no row."""

from typing import NamedTuple, Self

import numpy as np
from scipy.special import ndtri
from scipy.stats import rankdata

from ppmix.data.rows import Rows

_N_BINS = 32


class Profile(NamedTuple):
    """Each table has the means of Q bins of equal weight, in rising order."""

    covariates: np.ndarray | None  # (K, Q, p)
    errors: np.ndarray | None  # (K, Q, d) standard deviations, beside the observed cells
    together: float = 0.0  # the mean correlation between the ranks of a row's errors
    correlation: np.ndarray | None = None  # (d, d) the mean one of errors that are matrices

    @classmethod
    def of(cls, rows: Rows, chances: np.ndarray) -> Self:
        """Of rows in memory, with their (n, K) responsibilities."""
        # A component that the rows have missed gets the profile of them all.
        mass = (chances + 1e-3 / len(rows)) * rows.weights[:, None]
        covariates = rows.extras.get("covariates")
        profile = cls(None if covariates is None else _binned(covariates, mass), None)
        if (errors := rows.extras.get("errors")) is None:
            return profile
        sds = errors if errors.ndim == 2 else np.sqrt(errors.diagonal(axis1=1, axis2=2))
        seen = np.where(np.isnan(rows.x), np.nan, sds)
        # Of the roots, since a few huge errors would carry their bin away.
        profile = profile._replace(errors=_binned(seen**0.5, mass) ** 2, together=_together(seen))
        if errors.ndim == 2:
            return profile
        unit = np.where(sds > 0, sds, np.inf)
        total = np.tensordot(rows.weights, errors / unit[:, None] / unit[..., None], 1)
        total += 1e-9 * np.eye(len(total))
        scale = np.sqrt(total.diagonal())
        return profile._replace(correlation=total / np.outer(scale, scale))

    def typical(self, k: int, n: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """The extras of n rows in component k. The covariates are drawn one by one."""
        extras = {}
        if self.covariates is not None:
            uniform = rng.random((n, self.covariates.shape[2]))
            extras["covariates"] = _drawn(self.covariates[k], uniform)
        if self.errors is not None:
            normal = np.sqrt(1 - self.together) * rng.standard_normal((n, self.errors.shape[2]))
            normal += np.sqrt(self.together) * rng.standard_normal((n, 1))
            sds = extras["errors"] = _drawn(self.errors[k], normal)
            if self.correlation is not None:
                extras["errors"] = sds[:, None] * sds[..., None] * self.correlation
        return extras


def _binned(values: np.ndarray, mass: np.ndarray) -> np.ndarray:
    """(K, Q, m) from (n, m) values, of which NaN's do not count, and (n, K) weights."""
    means = np.zeros((mass.shape[1], _N_BINS, values.shape[1]))
    for j, column in enumerate(values.T):
        order = np.argsort(column)[: np.count_nonzero(~np.isnan(column))]
        if not order.size:
            continue
        middle = column[order[len(order) // 2]]
        for k, weight in enumerate(mass[order].T):
            share = weight / weight.sum()
            running = np.r_[0, np.cumsum(share * (column[order] - middle))]
            at_edges = np.interp(np.linspace(0, 1, _N_BINS + 1), np.r_[0, share.cumsum()], running)
            means[k, :, j] = middle + np.diff(at_edges) * _N_BINS
    return means


def _drawn(table: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """(n, m) from a (Q, m) table, with equally many in each bin and in the order of the keys."""
    bins = keys.argsort(0).argsort(0) * len(table) // len(keys)
    return np.take_along_axis(table, bins, axis=0)


def _together(values: np.ndarray) -> float:
    """The mean correlation between the normal scores of those columns that vary."""
    ranks = rankdata(values, axis=0, nan_policy="omit")
    scores = np.nan_to_num(ndtri((ranks - 0.5) / np.maximum((~np.isnan(values)).sum(0), 1)))
    scores = scores[:, scores.std(0) > 0]
    m = scores.shape[1]
    if m < 2:
        return 0.0
    return float(np.clip(((scores / scores.std(0)).sum(1).var() - m) / (m * (m - 1)), 0, 1))
