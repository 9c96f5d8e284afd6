"""What factor analysers leave for full covariance matrices to explain.

Let y be a cluster's rows, whitened by its analyser, and C their true covariance. Knowing C would
gain about |C - I|^2 / 4 nats a row, where

    |C - I|^2 = E (y' z)^2 - 2 E y' y + d

for independent rows y and z. On the rows that it was fitted to, an analyser that is right gets
less than 0, by about what its own errors cost on new rows.
"""

from dataclasses import replace

import numpy as np

from ppmix.data.kmeans import kmeans
from ppmix.data.rows import Rows
from ppmix.data.summary import Summary
from ppmix.families.low_rank.start import cluster_shifts, common_factors, principal_factors

#: A cluster of fewer rows may be outliers.
FEW_STRAYS = 12
_FAR = 2  # times the median distance from a cluster's mean


def misfit(rows: Rows, coefficients: np.ndarray, variance: np.ndarray) -> float:
    """In nats a row, from complete labelled rows, (K, 1 + R, d) means and loadings, and psi."""
    sd, gain = np.sqrt(variance), 0.0
    for j, own in enumerate(coefficients):
        members = (rows.label == j) & (rows.weights > 0)
        if members.sum() < 2:
            continue
        _, spreads, axes = np.linalg.svd(own[1:] / sd, full_matrices=False)
        y = (rows.x[members] - own[0]) / sd
        y -= (y @ axes.T * (1 - (1 + spreads**2) ** -0.5)) @ axes
        weight = rows.weights[members]
        share = weight / weight.sum()
        y *= np.sqrt(share)[:, None]
        squares = np.vecdot(y, y)
        products = y.T @ y if len(y) > len(sd) else y @ y.T
        of_pairs = (np.vdot(products, products) - squares @ squares) / (1 - share @ share)
        # Each of the fitted vectors ties n rows together, by d / n in each product y' z.
        tie = len(sd) * (share @ share)
        of_pairs -= (1 + np.count_nonzero(spreads > 1e-8)) * tie**2
        # The loadings' errors are in the first term already, and the mean's are not.
        gain += weight.sum() * ((of_pairs - 2 * squares.sum() + len(sd)) / 4 - tie / 2)
    return float(gain / rows.weights.sum())


def misfit_in_parts(sample: Rows, summary: Summary, k: int, most_rank: int) -> float:
    """The same before any fit, of the analysers that k-means clusters would start from."""
    scaled = (sample.x - summary.centre) / np.sqrt(summary.spread)
    parts = replace(sample, label=kmeans(scaled, sample.weights, k, np.random.default_rng(0)))
    return misfit(parts, *principal_factors(parts, k, most_rank, summary))


def misfit_when_tied(rows: Rows, most_rank: int, summary: Summary) -> float:
    """The same of one set of loadings for all the clusters of labelled rows, which may have gaps.

    Gaps at random, filled with their cluster's means, leave a covariance of the same rank. Far
    rows are drawn in, and clusters of strays left out, or they would decide a fourth moment.
    """
    assert rows.label is not None
    is_kept = np.bincount(rows.label)[rows.label] >= FEW_STRAYS
    if is_kept.mean() < 0.5:
        return np.inf
    rows = rows.take(np.flatnonzero(is_kept))
    assert rows.label is not None
    k = int(rows.label.max()) + 1
    means = (summary.centre + cluster_shifts(rows, k, summary))[rows.label]
    offsets = np.nan_to_num(rows.x - means)
    lengths = np.sqrt(offsets**2 @ (1 / summary.spread))
    reach = _FAR * np.median(lengths)
    offsets *= np.minimum(reach / (lengths + 1e-300), 1)[:, None]
    rows = replace(rows, x=means + offsets)
    return misfit(rows, *common_factors(rows, k, most_rank, summary))
