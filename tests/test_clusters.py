"""Components joined into clusters."""

import pickle
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from saved_fits import KINDS
from scipy.cluster import hierarchy
from scipy.stats import multivariate_normal, norm
from sklearn.datasets import make_circles
from sklearn.metrics import adjusted_rand_score as ari
from support import blobs

import ppmix
from ppmix._clusters import find_clusters
from ppmix._clusters.pairs import elliptical_pairs
from ppmix._fitted.density import Density
from ppmix.data.columns import Columns
from ppmix.families import Elliptical
from ppmix.guides import Components


def mixture(counts, means, covariances=None):
    means = np.array(means, float).reshape(len(counts), -1)
    k, d = means.shape
    covariances = np.broadcast_to(np.eye(d) if covariances is None else covariances, (k, d, d))
    weights = np.divide(counts, np.sum(counts))
    at = Components.gaussian(weights, means, np.linalg.inv(covariances)[:, None])
    return Density(Elliptical(d, d), at, Columns.all(None, d))


def joined(counts, means, covariances=None, class_of=None, names=None, n_clusters=None):
    class_of = np.array(class_of or [-1] * len(counts))
    density = mixture(counts, means, covariances)
    return find_clusters(density, np.array(counts, float), class_of, names, n_clusters)


def segments(ends):
    """The means and covariances of thin uniform segments between (K, 2, 2) ends."""
    along = ends[:, 1] - ends[:, 0]
    return ends.mean(1), along[:, :, None] * along[:, None] / 12 + 1e-6 * np.eye(2)


@cache
def rings():
    x, z = make_circles(700, noise=0.04, factor=0.45, random_state=3)
    return ppmix.fit(x), x, z


@cache
def strips():
    """Two uniform strips, 12 sd apart."""
    rng = np.random.default_rng(0)
    z = rng.integers(2, size=1200)
    return np.column_stack([12 * z + rng.standard_normal(1200), rng.random(1200)]), z


def test_the_pair_measures_match_integrals():
    weights, means = np.array([0.7, 0.3]), np.array([[0.0, 0.0], [4.0, 2.0]])
    covariances = np.array([[[1.0, 0.4], [0.4, 2.0]], [[0.5, -0.3], [-0.3, 1.0]]])
    pairs = elliptical_pairs(weights, means, covariances[:, None])

    grid = np.stack(np.meshgrid(*[np.arange(-8, 12, 0.05)] * 2), axis=-1)
    f, g = (w * multivariate_normal(m, s).pdf(grid) for w, m, s in zip(weights, means, covariances))
    assert pairs.overlap[0, 1] == pytest.approx(np.log(np.sqrt(f * g).sum() * 0.05**2 / 0.3))
    assert pairs.peak[0] - pairs.peak[1] == pytest.approx(np.log(f.max() / g.max()))

    u = np.linalg.solve(covariances.sum(0), means[1])
    t = np.linspace(0, u @ means[1], 20001)
    f, g = (
        w * norm(u @ m, np.sqrt(u @ s @ u)).pdf(t) for w, m, s in zip(weights, means, covariances)
    )
    total = f + g
    saddle = total[2000:-2000].min()
    assert pairs.valley[0, 1] == pytest.approx(np.log(total[-2000:].max() / saddle), abs=0.02)
    assert pairs.step[0, 1] == pytest.approx(np.log(f.max() / g.max()))


@pytest.mark.parametrize("angle", [0, 0.5, 1.5, 2.5])
def test_segments_that_touch_are_root_three_apart_at_any_angle(angle):
    ends = np.array([[[-1, 0], [0, 0]], [[0, 0], [np.cos(angle), np.sin(angle)]]])
    means, covariances = segments(ends)
    pairs = elliptical_pairs(np.full(2, 0.5), means, covariances[:, None])
    assert pairs.separation[0, 1] == pytest.approx(np.sqrt(3), rel=1e-3)


def test_rings_are_two_clusters():
    fit, x, z = rings()
    assert fit.n_components > 10
    assert fit.clusters().n_clusters == 2
    assert ari(z, fit.clusters().predict(x)) == 1


def test_a_skewed_lump_is_one_cluster():
    fit = ppmix.fit(np.random.default_rng(7).lognormal(size=(1000, 2)))
    assert fit.n_components > 4
    assert fit.clusters().n_clusters == 1


@pytest.mark.parametrize("rows", [15, 100, 100_000])
def test_gaussians_with_a_valley_stay_apart(rows):
    grid = 4.0 * np.array([(i, j) for i in range(4) for j in range(4)])
    assert joined([rows] * 16, grid).n_clusters == 16
    assert joined([rows] * 4, [0, 2.5, 5, 20]).members == ((0, 1, 2), (3,))


def test_gaussians_that_cross_stay_apart():
    assert (
        joined([500, 500], np.zeros((2, 2)), [np.diag([1, 400]), np.diag([400, 1])]).n_clusters == 2
    )


def test_a_narrow_gaussian_does_not_swallow_a_broad_one_in_many_columns():
    means = np.outer([0, 9], np.eye(200)[0])
    assert joined([500, 500], means, [np.eye(200), 4 * np.eye(200)]).n_clusters == 2


def test_a_bridge_or_a_halo_does_not_join_two_peaks():
    assert joined([500, 60, 500], [0, 5, 10], np.reshape([1, 6, 1], (3, 1, 1))).n_clusters == 2
    halos = joined([500, 150, 150, 500], [0, 0, 9, 9], np.reshape([1, 9, 9, 1], (4, 1, 1)))
    assert halos.members == ((0, 1), (2, 3))


def test_a_gap_in_a_curve_is_judged_by_the_rows_that_it_lacks():
    angles = np.arange(8)[:, None] * 0.6 + [0, 0.5]
    means, covariances = segments(np.stack([np.cos(angles), np.sin(angles)], axis=-1))
    assert joined([15] * 8, means, covariances).n_clusters == 1
    assert joined([1500] * 8, means, covariances).n_clusters == 8


def test_an_empty_component_is_no_cluster_and_no_bridge():
    clusters = joined([300, 1e-6, 300], [0, 10, 20], np.reshape([1, 100, 1], (3, 1, 1)))
    assert clusters.n_clusters == 2


def test_units_and_offsets_change_nothing():
    fit, _, _ = rings()
    unit = np.array([1e-7, -1e8])
    means = fit.density.means * unit + [1e-3, 1e9]
    before = joined(fit.counts, fit.density.means, fit.density.covariances)
    after = joined(fit.counts, means, fit.density.covariances * np.outer(unit, unit))
    assert after.members == before.members == fit.clusters().members
    np.testing.assert_allclose(after.linkage, before.linkage, atol=1e-8)


def test_each_cut_is_scipys_cut_of_the_tree():
    fit, _, _ = rings()
    linkage = fit.clusters().linkage
    assert hierarchy.is_valid_linkage(linkage.copy()) and hierarchy.is_monotonic(linkage.copy())
    for n in range(1, fit.n_components + 1):
        flat = hierarchy.fcluster(linkage.copy(), n, "maxclust")
        expected = sorted(tuple(np.flatnonzero(flat == name)) for name in set(flat))
        assert list(fit.clusters(n).members) == expected


@pytest.mark.parametrize("covariance", ["full", "diag", "tied"])
def test_noise_tails_and_a_column_set_aside(covariance):
    x, z = strips()
    x = np.vstack([x, np.random.default_rng(1).uniform(-60, 60, (30, 2))])
    x = np.column_stack([x, np.ones(len(x))])
    fit = ppmix.fit(x, ppmix.models.student_t(noise=True, covariance=covariance))
    clusters = fit.clusters()
    assert clusters.n_clusters == 2 < fit.n_components
    assert ari(z, clusters.predict(x[:1200])) > 0.98
    assert np.mean(clusters.predict(x[1200:]) == -1) > 0.9
    assert clusters.weights.sum() + fit.noise_weight == pytest.approx(1)
    own, components = clusters.predict_proba(x), fit.predict_proba(x)
    for column, group in enumerate([*clusters.members, [-1]]):
        np.testing.assert_allclose(own[:, column], components[:, list(group)].sum(1))


def test_labelled_classes_are_never_joined():
    x, z = blobs(600, [[0, 0], [2, 0], [15, 0]])
    x = np.vstack([x, [[300, 300], [-300, 200], [100, -300]]])
    labels = [["a", "b", None][j] for j in z] + [None] * 3
    fit = ppmix.fit(x, ppmix.models.dnw(noise=True), labels=labels)
    clusters = fit.clusters()
    assert clusters.classes == ("a", "b", "new 1", None)
    assert list(clusters.predict([[-1, 0], [3, 0], [15, 0], [200, 0]])) == list(clusters.classes)
    assert fit.clusters(2).members == ((0,), (1, 2))
    with pytest.raises(ValueError, match=r"at least 2, not 1: the labels hold 2 classes"):
        fit.clusters(1)


def test_the_components_of_one_class_stay_together():
    given = {"class_of": [1, -1, 0, 1, -1], "names": ("a", "b", "new 1", "new 2")}
    parts = [100] * 5, [0, 1.5, 4, 50, 100]
    assert joined(*parts, **given).members == ((2,), (0, 1, 3), (4,))
    assert joined(*parts, **given, n_clusters=4).members == ((2,), (0, 3), (1,), (4,))
    with pytest.raises(ValueError, match=r"at most 4, not 5.*one class stay together"):
        joined(*parts, **given, n_clusters=5)


def test_a_bad_number_of_clusters_is_refused():
    fit, _, _ = rings()
    with pytest.raises(ValueError, match=f"at most {fit.n_components}, not 99"):
        fit.clusters(99)
    with pytest.raises(ValueError, match="at least 1"):
        fit.clusters(0)
    with pytest.raises(TypeError, match="whole number"):
        fit.clusters(2.5)


def test_one_component_is_one_cluster():
    clusters = joined([10], [0])
    assert clusters.members == ((0,),) and clusters.linkage.shape == (0, 4)


def test_a_loaded_fit_and_a_pickle_give_the_same_clusters(tmp_path):
    fit, x, _ = rings()
    fit.save(tmp_path / "rings.ppmix")
    loaded = ppmix.load(tmp_path / "rings.ppmix").clusters()
    np.testing.assert_array_equal(loaded.linkage, fit.clusters().linkage)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(loaded)).predict(x), loaded.predict(x))


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "own-factor"])
def test_fits_of_format_1(kind):
    fit = ppmix.load(Path(__file__).with_name("format_1") / f"{kind}.ppmix")
    x = KINDS[kind]["x"]
    assert sorted(j for group in fit.clusters().members for j in group) == [0, 1, 2]
    np.testing.assert_array_equal(fit.clusters(3).predict(x), fit.predict(x))
