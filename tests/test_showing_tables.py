"""Summaries that fit on a screen, and pictures of heavy tails, levels, lines and groups."""

import re

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from support import blobs

import ppmix
from ppmix import plots

RNG = np.random.default_rng(0)
Z = np.arange(300) % 2
TABLE = pd.DataFrame(
    {
        "size": 8 * Z + RNG.normal(size=300),
        "colour": np.where(RNG.random(300) < 0.2 + 0.6 * Z, "$red^$", "_blue"),
        "visits": RNG.poisson(2 + 5 * Z),
    }
)


@pytest.fixture(scope="module")
def mixed():
    return ppmix.fit(TABLE, ppmix.models.dnw(kinds={"visits": "count"}), n_components=2)


def stated(summary, label):
    """(K, 3) the estimates and the intervals on the lines of this label."""
    pattern = re.escape(label) + r" +(\S+) +(\S+) to (\S+)"
    return np.array(re.findall(pattern, summary), float)


@pytest.mark.parametrize(("k", "d"), [(15, 2), (15, 40), (60, 1)])
def test_many_components_fit_on_a_screen(rng, k, d):
    centres = 30.0 * np.arange(k)[:, None] * np.r_[np.full(d - 1, 0.3), 1]
    x = pd.DataFrame(blobs(20 * k, centres)[0]).add_prefix("a rather long name of column ")
    model = ppmix.models.dnw(covariance="diag")
    fit = ppmix.fit(x, model, init=centres, n_components=k, tol=0, max_iter=3)
    lines = fit.summary().splitlines()
    assert len(lines) <= 50 and max(map(len, lines)) <= 100
    shown = {line.split()[0] for line in lines if re.match(r"\d+ +\d", line)}
    assert len(shown) == k or f"The {len(shown)} largest of {k}" in fit.summary()
    first = next(line for line in lines if line.startswith("1 "))
    assert float(re.search(r"(\S+) \(", first)[1]) == pytest.approx(fit.means[1, -1], abs=0.1)
    assert fit.summary(full=True).count(" mean a rather") == k * d


def test_the_summary_gives_kinds_and_level_probabilities(mixed):
    summary = mixed.summary()
    assert "numeric: size\ncategorical: colour\ncount: visits\n" in summary
    estimate, low, high = stated(summary, "P(colour = _blue)").T
    shares = TABLE.colour.eq("_blue").groupby(Z).mean()
    np.testing.assert_allclose(estimate, shares, atol=0.02)
    np.testing.assert_allclose(high - low, 3.29 * np.sqrt(shares * (1 - shares) / 150), rtol=0.2)


def test_slopes_are_stated_and_drawn(ax):
    t = pd.Series(np.linspace(-2, 2, 300), name="dose")
    y = pd.Series(np.where(Z, 3 + 2 * t, -t) + 0.2 * blobs(300, [[0]])[0][:, 0], name="y")
    fit = ppmix.fit(y, covariates=t, n_components=2)
    np.testing.assert_allclose(stated(fit.summary(), "slope y on dose")[:, 0], [-1, 2], atol=0.05)
    assert plots.mixture(fit, y, covariates=t, ax=ax).get_xlabel() == "dose"
    lines = [np.polyfit(*line.get_data(), 1) for line in ax.lines if line.get_linestyle() == "-"]
    np.testing.assert_allclose(lines, [[-1, 0], [2, 3]], atol=0.07)


def test_group_weights_are_stated_and_drawn(ax):
    fit = ppmix.fit(TABLE["size"], groups=TABLE.colour, n_components=2)
    weights = fit.group_weights["$red^$"]
    np.testing.assert_allclose(stated(fit.summary(), "weight in $red^$")[:, 0], weights, atol=0.01)
    plots.groups(fit, ax=ax)
    assert [label.get_text() for label in ax.get_yticklabels()] == [r"\$red^\$", "_blue"]
    assert [line.get_xdata()[0] for line in ax.lines[:2]] == weights.tolist()


def test_levels_are_drawn_by_name(mixed, ax):
    grid = plots.mixture(mixed, TABLE, ax=ax)
    assert [label.get_text() for label in grid[2, 1].get_xticklabels()] == [r"\$red^\$", "_blue"]
    heights = np.reshape([bar.get_height() for bar in grid[1, 1].patches], (2, 2))
    np.testing.assert_allclose(heights, pd.crosstab(Z, TABLE.colour, normalize=True), atol=0.02)


def test_the_density_with_the_errors_is_that_of_the_rows(ax, rng):
    x = rng.normal(0, np.hypot(1, 2), 2000)
    plots.mixture(ppmix.fit(x, errors=2.0, n_components=1), x, errors=2.0, ax=ax)
    before, after = (max(ax.lines[i].get_ydata()) for i in (0, 2))
    assert (before, after) == pytest.approx((0.4, 0.4 / np.hypot(1, 2)), rel=0.15)


def test_heavy_tails_and_many_rows_leave_the_clusters_visible(ax):
    x = blobs(10_000, [[0, 0], [6, 0]], df=1)[0]
    plots.mixture(ppmix.fit(x[:1000], ppmix.models.student_t(df=1), n_components=2), x, ax=ax)
    low, high = ax.get_xlim()
    assert -20 < low < -3 and 9 < high < 26 and np.ptp(x[:, 0]) > 1000
    marks = {line.get_marker(): len(line.get_xdata()) for line in ax.lines}
    inside = (x > [low, ax.get_ylim()[0]]) & (x < [high, ax.get_ylim()[1]])
    assert marks["o"] == 0 and marks["d"] == (~inside.all(1)).sum()


def gaussians(x, n_components):
    weights = numpyro.sample("w", dist.Dirichlet(np.ones(n_components)))
    means = numpyro.sample("m", dist.Normal(0, 5).expand((n_components,)).to_event(1))
    mixture = dist.MixtureSameFamily(dist.Categorical(weights), dist.Normal(means, 1))
    numpyro.sample("x", mixture, obs=x)


def test_a_users_gaussians_are_not_fitted_to_codes():
    with pytest.raises(ValueError, match="column 'colour' holds text"):
        ppmix.fit(TABLE.colour, gaussians, n_components=1)


def test_a_users_sites_keep_their_names_in_both_layouts(monkeypatch):
    fit = ppmix.fit(TABLE["size"], gaussians, n_components=2)
    ends = fit.intervals().parameters["m"]
    np.testing.assert_allclose(stated(fit.summary(), "m[1]"), [[8, *ends[1]]], atol=0.15)
    monkeypatch.setattr(ppmix.report, "SCREEN_LINES", 14)
    short = fit.summary()
    assert "m[k]" in short and "w[k]" not in short
    shown = re.findall(r"\((\S+) to (\S+)\)", short)
    np.testing.assert_allclose(np.array(shown, float), ends, atol=0.01)
