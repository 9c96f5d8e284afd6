"""Kinds of input on which mixture libraries go wrong, each with no options."""

import tracemalloc

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score
from support import TRIANGLE, blobs, with_holes

import ppmix
from ppmix.models import dnw, student_t

seeds = pytest.mark.parametrize("seed", range(3))


def finds(x, z, model=None, **options):
    fit = ppmix.fit(x, model, **options)
    assert fit.n_components == len(set(z))
    assert adjusted_rand_score(z, fit.predict(x)) > 0.95
    return fit


@seeds
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_total_and_a_constant_are_fitted_around_and_reported(seed, dtype):
    x, z = blobs(seed=seed)
    table = np.column_stack([np.full(300, 0.1), 1e6 * x, 1e6 * x.sum(1) + 5]).astype(dtype)
    fit = finds(table, z)
    assert "column 0: it is constant" in fit.summary()
    assert "column 3: it is a combination" in fit.summary()
    np.testing.assert_allclose(fit.means[:, 3], fit.means[:, 1:3].sum(1) + 5, atol=1)
    np.testing.assert_allclose(
        fit.covariances[:, 3, 3], fit.covariances[:, 1:3, 1:3].sum((1, 2)), 1e-5
    )
    drawn = fit.sample(10, seed=0)
    np.testing.assert_allclose(drawn[:, 3], drawn[:, 1:3].sum(1) + 5, atol=1)


def test_one_row_that_breaks_a_total_keeps_the_column():
    x = blobs(20_000)[0]
    table = np.column_stack([x, x.sum(1)])
    table[12_345, 2] += 1
    assert not any("Set aside" in note for note in ppmix.fit(table, max_components=3).notes)


def test_nothing_is_set_aside_under_a_prior_that_the_user_gave():
    x = np.column_stack([blobs()[0], np.ones(300)])
    assert ppmix.fit(x, dnw(scatter=1.0), n_components=3).covariances[:, 2, 2].min() > 0


@seeds
@pytest.mark.parametrize("length", [30, 300])
def test_parallel_cigars_are_split_along_the_gap(seed, length):
    x, z = blobs(400, [[0, 0], [0, 8]], seed)
    finds(x * [length, 1] @ np.array([[1, 1], [-1, 1]]), z)


@seeds
def test_the_evidence_peaks_at_the_true_k(seed):
    x = blobs(200, [[-4], [4]], seed)[0] / 10
    fits = [ppmix.fit(x, n_components=k) for k in range(1, 6)]
    assert np.argmax([fit.elbo for fit in fits]) == 1
    assert np.argmax([fit.log_evidence for fit in fits]) == 1


@seeds
@pytest.mark.parametrize("objective", ["vb", "byy"])
def test_rounded_values_make_no_spikes(seed, objective):
    x, z = blobs(600, [[0, 0], [6, 6]], seed)
    np.testing.assert_allclose(finds(x.round() / 10, z, objective=objective).resolution, 0.1)


@seeds
def test_a_binary_column_makes_no_clusters(seed):
    x, z = blobs(seed=seed)
    finds(np.column_stack([x, np.random.default_rng(seed + 9).random(300) < 0.5]), z)


@seeds
def test_more_columns_than_rows(seed):
    x, z = blobs(240, [np.zeros(50), np.full(50, 3)], seed)
    x[:, -1] = 1
    fit = finds(x[:40], z[:40])
    assert adjusted_rand_score(z[40:], fit.predict(x[40:])) == 1
    assert fit.score_samples(x[40:]).mean() > -49 * 1.42 - 12


@seeds
def test_missing_cells_keep_the_correlations(seed):
    rng, z = np.random.default_rng(seed), np.arange(400) % 2
    whole = 6.0 * z[:, None] + rng.multivariate_normal(np.zeros(4), 0.8 + 0.2 * np.eye(4), 400)
    x = with_holes(whole, seed=seed + 5)
    fit = finds(x, z)
    spread = np.sqrt(fit.covariances.diagonal(0, 1, 2))
    correlation = fit.covariances / spread[:, None] / spread[:, :, None]
    np.testing.assert_allclose(correlation, [0.8 + 0.2 * np.eye(4)] * 2, atol=0.1)
    assert np.median(np.abs(fit.impute(x) - whole)[np.isnan(x)]) < 0.45


@seeds
def test_wild_rows_among_heavy_tails_are_flagged(seed):
    x, z = blobs(600, [[0, 0], [10, 10]], seed, df=3)
    x[:5] = np.random.default_rng(seed).uniform(-500, 500, (5, 2))
    fit = ppmix.fit(x, student_t(noise=True))
    assert fit.n_components == 2
    assert (fit.predict(x[:5]) == -1).all()
    assert set(np.argsort(fit.outlier_score(x))[-6:]) > set(range(5))
    assert adjusted_rand_score(z[5:], fit.predict(x[5:])) > 0.93


@seeds
def test_one_wild_row_leaves_gaussian_clusters_whole(seed):
    x, z = blobs(seed=seed)
    x[0] = [1e5, -9999]
    assert adjusted_rand_score(z[1:], ppmix.fit(x).predict(x[1:])) > 0.98


@seeds
@pytest.mark.parametrize("gap", [1e3, 1e9])
def test_distant_clusters_keep_their_width(seed, gap):
    x, z = blobs(300, gap / 8 * TRIANGLE, seed)
    np.testing.assert_allclose(finds(x, z).covariances, [np.eye(2)] * 3, atol=0.35)


@seeds
def test_clusters_of_very_different_widths(seed):
    rng, z = np.random.default_rng(seed), np.arange(600) % 3
    widths = np.array([0.01, 1, 30])
    x = np.array([[0, 0], [10, 0], [200, 200]])[z] + widths[z, None] * rng.standard_normal((600, 2))
    np.testing.assert_allclose(np.sqrt(finds(x, z).covariances[:, 0, 0]), widths, rtol=0.2)


@pytest.mark.parametrize("d", [2, 6])
def test_sixty_clusters(d):
    lattice = 12 * np.stack(np.unravel_index(np.arange(60), (8, 8) if d == 2 else (2,) * 6), axis=1)
    finds(*blobs(1800, lattice))


def test_a_rare_cluster_among_many_rows(rng):
    centres = 6 * rng.standard_normal((5, 4))
    x, z = blobs(100_000, centres[:4])
    x[:40], z[:40] = centres[4] + rng.standard_normal((40, 4)), 4
    assert np.sort(finds(x, z).counts)[0] == pytest.approx(40, abs=3)


@pytest.mark.parametrize(
    ("n", "d"), [(30, 1), (30, 10), (30, 30), (100, 1), (100, 30), (2000, 3), (20_000, 2)]
)
def test_one_gaussian_is_one_component(n, d, rng):
    x = rng.standard_normal((n, d))
    assert ppmix.fit(x).n_components == 1
    assert ppmix.fit(x @ rng.standard_normal((d, d))).n_components == 1


def test_memory_does_not_grow_with_rows_times_k():
    x = blobs(400_000)[0]
    ppmix.fit(x[:40_000], n_components=30, tol=0, max_iter=1).predict(x[:40_000])
    tracemalloc.start()
    ppmix.fit(x, n_components=30, tol=0, max_iter=2).predict(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(x) * 30 * 8 / 2


@pytest.mark.parametrize("k", [None, 3])
def test_a_cluster_that_a_later_batch_lacks(k):
    centres = 10 * TRIANGLE + 100
    earlier = ppmix.fit(blobs(300, centres)[0])
    later = ppmix.fit(blobs(200, centres[:2], seed=1)[0], init=earlier, n_components=k)
    assert later.n_components == (k or 2)
    np.testing.assert_allclose(later.means[later.counts > 1], centres[:2], atol=0.4)
    assert later.means.min() > 90
    assert any("starved" in note for note in later.notes) == (k == 3)


@pytest.mark.parametrize("x", [[[1.0, 2.0]], [[1.0, 2.0]] * 20])
def test_equal_rows_are_one_component_with_a_note(x):
    fit = ppmix.fit(x)
    np.testing.assert_allclose(fit.means, [[1, 2]])
    assert "All rows are equal" in fit.summary()


@seeds
@pytest.mark.parametrize("objective", ["vb", "byy"])
def test_copies_of_rows_make_no_spikes(seed, objective):
    x, z = blobs(150, seed=seed)
    weight = np.random.default_rng(seed).integers(0, 4, 150) * np.where(z == 0, 5, 1)
    fit = finds(x, z, sample_weight=weight, objective=objective)
    effective = weight * weight.sum() / (weight @ weight)
    np.testing.assert_allclose(np.sort(fit.counts), np.sort(np.bincount(z, effective)), atol=0.2)
    assert "Copies are no new evidence" in fit.summary()
    assert max(fit.path, key=fit.path.get) == 3
    finds(x.round(2).repeat(10, axis=0), z.repeat(10), objective=objective)


def test_copies_among_many_rows_make_no_spikes():
    x, z = blobs(5000)
    finds(x, z, sample_weight=np.full(5000, 10))
    finds(x.repeat(6, axis=0), z.repeat(6))


def test_the_counts_of_a_histogram_are_evidence():
    counts, edges = np.histogram(blobs(20_000, [[0], [2.4]])[0], 40)
    fit = ppmix.fit(edges[:-1], sample_weight=counts)
    assert fit.n_components == 2 and not fit.notes


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x: np.vstack([x[:-10], np.tile(x.mean(0) - 3, (10, 1))]),
        lambda x: np.round(1.8 * x + 32),
        lambda x: (x / 10 + 1e5).astype(np.float32),
        lambda x: np.sqrt(x + 20),
    ],
    ids=["imputed", "converted", "float32", "root"],
)
def test_rounding_is_seen_without_an_exact_grid(spoil):
    assert ppmix.fit(spoil(blobs(600, [[0, 0], [6, 6]])[0].round())).n_components == 2


def test_missing_cells_do_not_multiply_the_rounding(rng):
    x = np.column_stack([rng.standard_normal(1000), rng.random(1000) < 0.5])
    x[rng.random(1000) < 0.9, 1] = np.nan
    fit = ppmix.fit(x, dnw(kinds="numeric"), n_components=1)
    assert fit.covariances[0, 1, 1] == pytest.approx(1 / 4, abs=0.03)
    np.testing.assert_allclose(fit.resolution, [0, 1])


def test_a_total_that_was_set_aside_still_fills_in_a_missing_part():
    x, z = blobs()
    table = np.column_stack([x, x.sum(1)])
    table[30:, 0] = np.nan
    np.testing.assert_allclose(finds(table, z).impute(table)[:, 0], x[:, 0], atol=1e-9)


def test_an_outlier_does_not_take_one_of_a_given_k():
    rng = np.random.default_rng(3)
    z = rng.integers(0, 5, 100)
    x = rng.normal(size=(100, 40)) + 3 * rng.normal(size=(5, 40))[z]
    x[:2] += 15 * rng.normal(size=(2, 40))
    assert ppmix.fit(x, n_components=5).counts.min() > 10


def test_far_fewer_rows_than_columns_converge():
    x, z = blobs(12, [np.zeros(100), np.full(100, 2)])
    fit = ppmix.fit(x, max_iter=300)
    assert fit.converged and fit.predict(x).tolist() == z.tolist()
