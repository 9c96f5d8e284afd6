import importlib
import pathlib

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.path import Path
from scipy import stats
from support import blobs, with_holes

import ppmix
from ppmix import plots


@pytest.fixture(scope="module")
def fit():
    return ppmix.fit(pd.DataFrame(blobs()[0], columns=["$ in $^", "v"]))


def marked(ax, marker):
    (line,) = [line for line in ax.lines if line.get_marker() == marker]
    return line.get_xydata().tolist()


@pytest.mark.parametrize("model", [ppmix.models.dnw(), ppmix.models.student_t(df=4)], ids=repr)
def test_ellipses_hold_their_share_of_a_component(ax, model):
    x = blobs(4000, [[0, 0]], df=getattr(model, "df", None))[0] @ [[100, 0.5], [0, 0.2]]
    assert plots.mixture(ppmix.fit(x, model, n_components=1), ax=ax) is ax
    shares = [Path(line.get_xydata()).contains_points(x).mean() for line in ax.lines]
    np.testing.assert_allclose(shares, [0.5, 0.95], atol=0.02)


def test_uncertain_and_outlying_rows_are_marked(ax):
    close = ppmix.fit(blobs(2000, [[0, 0], [4, 0]])[0], n_components=2)
    plots.mixture(close, [[0, 0], [2, 0], [20, 20]], ax=ax)
    assert marked(ax, "o") == [[2, 0]]
    assert marked(ax, "x") == [[20, 20]]


@pytest.mark.parametrize("noise", [False, True])
def test_no_outlying_row_is_inside_an_ellipse_of_a_heavy_tail(ax, rng, noise):
    x = blobs(1000, [[0, 0]], df=2)[0].clip(-9, 9)
    x = np.r_[x, rng.uniform(-9, 9, (1000 * noise, 2))]
    fit = ppmix.fit(x, ppmix.models.student_t(df=2, noise=noise), n_components=1)
    plots.mixture(fit, x, ax=ax)
    # The line is a polygon inside the ellipse. Stretched so, its sides touch the ellipse.
    corners, centre = ax.lines[-1].get_xydata(), fit.means[0]
    around = centre + (corners - centre) / np.cos(np.pi / (len(corners) - 1))
    beyond, outside = ({*map(tuple, x[~Path(p).contains_points(x)])} for p in (around, corners))
    assert set() < beyond <= {*map(tuple, marked(ax, "x"))} <= outside


def test_the_histogram_of_few_rows_is_finer_than_their_clusters(ax):
    x = ppmix.datasets.galaxies()
    plots.mixture(ppmix.fit(x, n_components=6), x, ax=ax)
    edges = np.unique(ax.patches[0].get_xy()[:, 0])
    # The two large groups are at about 20,000 and 23,000 km/s.
    assert ((edges > 20_000) & (edges < 23_000)).sum() >= 5


def test_a_large_table_still_shows_its_outlier(ax, fit):
    plots.mixture(fit, np.r_[blobs(40_000)[0], [[30, 30]]], ax=ax)
    assert [30, 30] in marked(ax, "x")
    assert len(ax.collections[0].get_offsets()) < 11_000
    assert (ax.get_xlabel(), ax.get_ylabel()) == (r"\$ in \$^", "v")


def test_rows_in_batches(ax, fit):
    plots.mixture(fit, np.split(blobs()[0], 3), columns=["v"], ax=ax)
    assert len(ax.collections[-1].get_offsets()) == 300


def test_the_density_of_one_column_integrates_to_one(ax, rng):
    x = np.r_[blobs(300, [[0], [9]])[0][:, 0], rng.uniform(-30, 30, 60)]
    plots.mixture(ppmix.fit(x, ppmix.models.dnw(noise=True), n_components=2), x, ax=ax)
    grid, density = ax.lines[0].get_data()
    assert np.trapezoid(density, grid) == pytest.approx(1, abs=0.01)


def test_a_column_that_is_a_combination_has_its_density(ax):
    x = blobs(2000, [[0, 0]])[0]
    total = x.sum(1)
    plots.mixture(ppmix.fit(np.c_[x, total], n_components=1), columns=[2], ax=ax)
    grid, density = ax.lines[0].get_data()
    np.testing.assert_allclose(density, stats.norm(total.mean(), total.std()).pdf(grid), atol=0.02)


def test_a_family_of_ones_own(ax, rng, monkeypatch):
    monkeypatch.syspath_prepend(pathlib.Path(__file__).parents[1] / "guides")
    model = importlib.import_module("poisson").model
    x = rng.poisson([2, 30, 50], (2000, 3))
    grid = plots.mixture(ppmix.fit(x, model, n_components=1), np.r_[x, [[20, 30, 50]]], ax=ax)
    counts, chances = grid[0, 0].lines[0].get_data()
    np.testing.assert_allclose(chances, stats.poisson(2).pmf(counts), atol=0.02)
    assert chances.sum() == pytest.approx(1, abs=0.01)
    inside = Path(grid[2, 1].lines[-1].get_xydata()).contains_points(x[:, 1:])
    assert inside.mean() == pytest.approx(0.95, abs=0.02)
    assert [20, 30] in marked(grid[1, 0], "x")


def test_pairs_show_the_columns_that_part_the_clusters(ax):
    x = with_holes(blobs(200, [[0] * 7, [0, 9, 9, 0, 9, 9, 9]])[0], 0.05)
    grid = plots.mixture(ppmix.fit(x, n_components=2), x, ax=ax)
    assert [cell.get_xlabel() for cell in grid[-1]] == ["x1", "x2", "x4", "x5", "x6"]


def test_the_path_peaks_at_the_chosen_k(ax, fit):
    k, score = plots.path(fit, ax=ax).lines[0].get_data()
    assert (k[np.argmax(score)], max(score)) == (3, 0)


def test_convergence_on_a_new_figure(fit):
    ax = plots.convergence(fit)
    pyplot.close(ax.figure)
    np.testing.assert_allclose(ax.lines[0].get_ydata() + fit.history[-1], fit.history)


def test_a_comparison_lists_the_best_first(ax):
    fits = {k: ppmix.fit(blobs()[0], n_components=k) for k in (1, 3)}
    plots.comparison(ppmix.compare(fits), ax=ax)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["3 (K = 3)", "1 (K = 1)"]
    gaps = ax.collections[-1].get_offsets()[:, 0].tolist()
    assert gaps == [0, fits[1].log_evidence - fits[3].log_evidence]


def test_wrong_arguments(fit):
    with pytest.raises(TypeError, match=r"result of ppmix\.fit"):
        plots.mixture(blobs()[0], fit)
    with pytest.raises(ValueError, match="no column 'w'"):
        plots.mixture(fit, columns=["w"])
