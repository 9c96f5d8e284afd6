"""The search finds the fit that its own score prefers."""

import numpy as np
import pytest
from scipy.stats import norm
from sklearn.cluster import AgglomerativeClustering
from sklearn.datasets import load_digits
from sklearn.metrics import adjusted_rand_score
from support import blobs, exact_evidence, numpyro_elbo, with_holes

import ppmix
from ppmix._search.loop import Ascent
from ppmix._search.settings import SETTINGS
from ppmix._search.trials import Trials
from ppmix.data.cuts import best_cut, partition
from ppmix.distributions import NoiseBox
from ppmix.models import dnw, student_t


def lattice(rng, n, d, side, gap):
    """Clusters that differ in two of the columns, which all have units of their own."""
    z = rng.integers(side**2, size=n)
    x = rng.standard_normal((n, d))
    x[:, [1, -1]] += gap * np.column_stack([z % side, z // side])
    return x * rng.lognormal(0, 3, d), z


def field_and_clump(rng):
    field = 3 * rng.standard_normal((2000, 2))
    return np.vstack([field, rng.normal([-2, 1.5], 0.05, (40, 2))])


@pytest.mark.parametrize(("n", "d", "side", "gap"), [(400, 25, 2, 8), (1200, 4, 5, 40)])
@pytest.mark.parametrize("given", [False, True])
def test_columns_without_signal_hide_nothing(rng, n, d, side, gap, given):
    x, z = lattice(rng, n, d, side, gap)
    fit = ppmix.fit(x, n_components=side**2 if given else None)
    assert adjusted_rand_score(z, fit.predict(x)) > 0.99
    assert fit.log_evidence > ppmix.fit(x, n_components=side**2, init=z).log_evidence - 1


@pytest.mark.parametrize(
    ("model", "objective"),
    [
        (student_t(noise=True), "vb"),
        (dnw(covariance="diag"), "mml"),
        (dnw(covariance="tied"), "map"),
        (dnw(learn=False), "vb"),
        (dnw(), "byy"),
    ],
    ids=str,
)
def test_nor_do_they_under_other_models_and_objectives(rng, model, objective):
    x, z = lattice(rng, 400, 15, 2, 30)
    assert adjusted_rand_score(z, ppmix.fit(x, model, objective).predict(x)) > 0.99


def test_a_cut_gains_what_two_fitted_gaussians_do(rng):
    x = np.r_[rng.normal(0, 1, 3000), rng.normal(12, 2, 1000)]
    cut = best_cut(x[:, None], np.ones(4000), np.zeros(1))
    sides = [x[cut.side == side] for side in (0, 1)]
    apart = sum((norm.logpdf(s, s.mean(), s.std()) + np.log(len(s) / 4000)).sum() for s in sides)
    assert cut.gain == pytest.approx(apart - norm.logpdf(x, x.mean(), x.std()).sum(), abs=0.05)
    assert abs(len(sides[0]) - 3000) <= 1


@pytest.mark.parametrize("kind", ["gaussian", "uniform", "rounded"])
def test_cuts_leave_one_lump_whole(rng, kind):
    x = rng.random((1500, 3)) if kind == "uniform" else rng.standard_normal((1500, 3))
    step = kind == "rounded"
    label = partition(x.round() if step else x, np.ones(1500), np.full(3, step / 12))
    assert not label.any()


def test_cuts_part_a_lattice_with_missing_cells(rng):
    x, z = lattice(rng, 1500, 10, 4, 12)
    label = partition(with_holes(x, 0.05), np.ones(1500), np.zeros(10))
    assert np.mean(label >= 0) > 0.85
    assert adjusted_rand_score(z[label >= 0], label[label >= 0]) > 0.95


@pytest.mark.parametrize(("n", "d"), [(3000, 1), (3000, 2)])
def test_byy_passes_a_second_peak_of_its_score(n, d):
    x = blobs(n, 10 * np.eye(2, d, -1))[0]
    assert ppmix.fit(x, objective="byy").n_components == 2


@pytest.mark.parametrize("model", [dnw(), dnw(covariance="diag"), student_t()], ids=repr)
def test_a_tight_cluster_inside_a_broad_field_keeps_its_width(rng, model):
    x = field_and_clump(rng)
    fit = ppmix.fit(x, model)
    tight = fit.counts.argmin()
    assert fit.n_components == 2
    assert np.mean(fit.predict(x[2000:]) == tight) > 0.9
    np.testing.assert_allclose(np.sqrt(fit.covariances[tight].diagonal()), 0.05, rtol=0.3)
    low, high = fit.intervals(0.99).sds[tight].T
    assert ((low < 0.05) & (high > 0.05) & (high < 0.1)).all()
    assert np.diff(fit.history).min() > -1e-8


def test_a_narrowing_is_part_of_the_declared_model(rng):
    x = np.vstack([rng.standard_normal((80, 2)), rng.normal(30, 0.01, (40, 2))])
    z = np.repeat([0, 1], [80, 40])
    fit = ppmix.fit(x, dnw(concentration=1.0, learn="diagonal"), labels=z)
    learned = fit.hyper_parameters
    assert learned["narrowing"][0] == 1 and learned["narrowing"][1] < 1e-3
    scatter = np.diag(learned["scatter"] + fit.data.floor)
    exact = sum(
        exact_evidence(
            x[z == j], x.mean(0), s * learned["mean_precision"], learned["dof"], s * scatter
        )
        for j, s in enumerate(learned["narrowing"])
    )
    counts = np.sum(np.log(np.r_[1:81, 1:41])) - np.sum(np.log(np.r_[1:122]))
    assert fit.elbo == pytest.approx(exact + counts, abs=1e-6)
    assert fit.elbo == pytest.approx(numpyro_elbo(fit, x, draws=20)[0], abs=1e-4)
    assert fit.log_evidence == pytest.approx(fit.elbo - (4 + 2) / 2 * np.log(120))
    assert fit.diagnose(x).khat < 0.7


def test_rows_that_coincide_get_no_narrowing():
    x = np.vstack([blobs()[0], np.tile([1.0, 0.5], (8, 1))])
    fit = ppmix.fit(x, weighting="counts")
    assert "narrowing" not in fit.hyper_parameters
    assert np.linalg.eigvalsh(fit.covariances).min() > 0.01


def test_rows_leave_a_component_that_has_bent_to_them():
    x = load_digits(n_class=5).data[:500]
    ward = ppmix.fit(x, n_components=5, init=AgglomerativeClustering(5).fit_predict(x))
    assert ppmix.fit(x, n_components=5).log_evidence > ward.log_evidence


@pytest.mark.parametrize("wild", [[-999, -999], [3, 1e6]])
@pytest.mark.parametrize("k", [None, 3])
def test_a_wild_row_leaves_the_noise_on(rng, wild, k):
    x, z = blobs(900)
    rows = np.vstack([x, rng.uniform(-10, 20, (80, 2)), [wild]])
    fit = ppmix.fit(rows, dnw(noise=True), n_components=k)
    label = fit.predict(rows)
    assert fit.n_components == 3 and label[-1] == -1
    assert np.mean(label[900:] == -1) > 0.7
    assert adjusted_rand_score(z, label[:900]) > 0.95


def test_a_component_spent_on_a_wild_row_is_reported():
    x = np.vstack([blobs()[0], [[-999, -999]]])
    assert "hold only a few wild rows" in ppmix.fit(x, n_components=3).summary()


def test_nested_noise_boxes_draw_from_their_density(rng):
    box = NoiseBox(np.zeros(2), np.ones(2), outer=NoiseBox(np.full(2, -3.0), np.ones(2)))
    drawn = box.quantile(np, rng.random((200_000, 2)))
    for corner in ([0.2, 0.2], [-2, 0.2], [-2, -2]):
        share = np.mean(((drawn > corner) & (drawn < np.add(corner, 0.5))).all(1))
        density = np.exp(box.log_density(np, np.add(corner, 0.25)))
        assert share == pytest.approx(density / 4, rel=0.08)
    joint = box.log_density(np, np.array([0.5, -1.0])) - box.log_density(
        np, np.array([0.5, np.nan])
    )
    assert box.given(np.array([0.5, np.nan])).log_density(np, np.array([-1.0])) == pytest.approx(
        joint
    )


def test_rows_without_weight_take_no_part_in_a_cut(rng):
    x = rng.standard_normal((9000, 3))
    assert ppmix.fit(x, sample_weight=np.arange(9000) % 2).n_components == 1


def test_the_seed_hardly_matters_where_components_tile_skewed_lumps(rng):
    x = rng.gamma(2, 1, (1200, 2)) + 10 * rng.integers(2, size=(1200, 1))
    assert np.ptp([ppmix.fit(x, seed=seed).log_evidence for seed in range(3)]) < 10


def test_components_that_tile_a_shape_stop_sliding_unless_tol_is_given(rng, monkeypatch):
    monkeypatch.setattr(SETTINGS, "slide", 8)  # so few rows settle in under 30 sweeps
    centres = 30 * np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
    x, new = (rng.gamma(2, size=(n, 2)) + centres[np.arange(n) % 4] for n in (14_000, 40_000))
    quick = ppmix.fit(x)
    exact = ppmix.fit(x, n_components=quick.n_components, init=quick, tol=1e-3)
    assert quick.n_components > 25 and quick.converged and exact.converged
    assert "0.001 nats" in exact.stop_reason and "0.001 nats" not in quick.stop_reason
    assert quick.score_samples(new).mean() > exact.score_samples(new).mean() - 0.002
    # The rows' own density has an entropy of 2 (1 + Euler's constant) + ln 4.
    assert quick.score_samples(new).mean() > -2 * (1 + np.euler_gamma) - np.log(4) - 0.05


def test_pruning_waits_for_many_spare_components_to_starve(rng):
    x = rng.standard_normal((10_000, 2)) + 20 * rng.integers(4, size=(10_000, 2))
    how = {"search": "prune", "max_components": 50, "objective": "mml"}
    fit, exact = ppmix.fit(x, **how), ppmix.fit(x, tol=1e-3, **how)
    assert fit.n_components == exact.n_components < 50


def test_an_ascent_that_leaps_and_then_stands_still_has_no_pace():
    assert Ascent(None, (0.0, 500.0, 500.0, 500.0)).pace == 0
    assert Ascent(None, (0.0, 2.0, 4.0, 6.0)).pace == 2 * SETTINGS.window


@pytest.mark.parametrize(("seed", "heavy"), [(0, 1e7), (3, 1e4)])
def test_rounding_error_about_a_heavy_row_is_no_width_to_learn(seed, heavy):
    rng = np.random.default_rng(seed)
    x = rng.normal(0, 40, (12, 3))[rng.integers(12, size=400)] + rng.normal(size=(400, 3))
    weight = rng.choice([0, 1, heavy], 400)
    fit = ppmix.fit(x, max_components=25, sample_weight=weight, weighting="counts")
    assert np.isfinite(fit.elbo) and (np.linalg.eigvalsh(fit.covariances) > 0).all()


@pytest.mark.parametrize(("most", "pays"), [(None, False), (2, True)])
def test_a_cut_is_tried_on_all_of_many_rows_only_if_it_pays_on_fewer(rng, monkeypatch, most, pays):
    monkeypatch.setattr(SETTINGS, "jury_rows", 40_000)
    monkeypatch.setattr(SETTINGS, "likely_split", -np.inf)
    x = rng.standard_normal((300_000, 2)) + 9 * rng.integers(3, size=(300_000, 1))
    attempt, cut_on = Trials.attempt, set()

    def watched(trials, start, effort, like=None, form=None):
        trial = attempt(trials, start, effort, like, form)
        if like is not None and trial.k > like.k:
            cut_on.add(round(trial.stats.total))
        return trial

    monkeypatch.setattr(Trials, "attempt", watched)
    fit = ppmix.fit(x, **({"max_components": most} if most else {}))
    assert fit.n_components == (most or 3)
    assert (len(x) in cut_on) == pays
