"""How much evidence weights and repeated rows are."""

from pathlib import Path

import jax
import numpy as np
import pytest
import saved_fits
from numpyro.infer.util import log_density
from support import blobs, with_holes

import ppmix
from ppmix._reading.tracing import scoped
from ppmix.data import tally
from ppmix.data.rows import Rows
from ppmix.data.weighting import weigh
from ppmix.models import dnw, student_t

X, Z = blobs(1500)


def effective(x, weight=None, kind=None, label=None):
    """Each row's effective weight, and the notes."""
    weight = None if weight is None else np.asarray(weight, float)
    rows = Rows(np.asarray(x, float).reshape(len(x), -1), weight, label).without_empty()
    _, weighting, notes = weigh(rows, kind)
    found = weighting.effective(rows.weight, len(x))
    return np.ones(len(x)) if found is None else found, " ".join(notes)


def kish(weight):
    return weight * weight.sum() / (weight @ weight)


def with_piles(x, n=10, copies=30):
    return np.vstack([x, x[:n].repeat(copies, 0)])


def histogram(x, bins):
    counts, edges = np.histogram(x, bins)
    return (edges[1:] + edges[:-1]) / 2, counts


@pytest.mark.parametrize("scale", [1e-200, 1e-3, 0.37, 1e6])
def test_sampling_weights_have_kishs_size_at_any_scale(scale, rng):
    weight = rng.lognormal(0, 1, 1500) * (rng.random(1500) < 0.9)
    for x in (X, X.round()):
        np.testing.assert_allclose(effective(x, scale * weight)[0], kish(weight))


@pytest.mark.parametrize("each", [0.25, 1, 5, 1e200])
def test_equal_weights_change_nothing(each):
    for x in (X, X.round(1), with_piles(X)):
        np.testing.assert_allclose(effective(x, np.full(len(x), each))[0], effective(x)[0])


@pytest.mark.parametrize(("decimals", "error"), [(9, 1e-9), (2, 0.05), (1, 0.15)])
def test_whole_population_weights_are_sampling_weights(decimals, error, rng):
    weight = np.round(800 * rng.lognormal(0, 0.5, 1500))
    found, note = effective(X.round(decimals), weight)
    np.testing.assert_allclose(found, kish(weight), rtol=error)
    assert "taken as sampling weights" in note


def test_a_few_weighted_values_are_no_histogram(rng):
    weight = np.round(800 * rng.lognormal(0, 0.8, 40))
    np.testing.assert_allclose(effective(X[:40, 0], weight)[0], kish(weight))


def test_whole_numbers_that_could_be_either_get_a_note_and_can_be_overridden(rng):
    x, weight = X[:, 0] > 4, rng.integers(100, 900, 1500)
    found, note = effective(x, weight)
    assert (found == weight).all() and "taken as counts" in note
    np.testing.assert_allclose(effective(x, weight, "sampling")[0], kish(weight))
    assert (effective(with_piles(X), np.full(1800, 2.5), "counts")[0] == 2.5).all()
    assert "counts sum to 1" in effective(X, np.full(1500, 1 / 1500), "counts")[1]
    with pytest.raises(ValueError, match="weighting must be one of"):
        ppmix.fit(X, weighting="survey")


@pytest.mark.parametrize("decimals", [9, 2, 1])
def test_piles_are_cut_and_chance_ties_are_not(decimals):
    x = X.round(decimals)
    assert (effective(x)[0] == 1).all()
    found, note = effective(with_piles(x))
    assert found.sum() == pytest.approx(1500, abs=0 if decimals == 9 else 15)
    assert "10 distinct rows" in note


def test_a_block_of_zeros_counts_once_whatever_the_weights(rng):
    x = np.vstack([X, np.zeros((900, 2))])
    assert effective(x)[0][1500:].sum() == pytest.approx(1)
    found = effective(x, rng.uniform(1, 2, 2400))[0]
    assert found[1500:].sum() == pytest.approx(found[:1500].mean(), rel=0.05)


def test_a_bootstrap_resample_keeps_its_weights_at_half_the_size(rng):
    found = effective(X[rng.integers(1500, size=1500)])[0]
    assert np.ptp(found) == 0 and found.sum() == pytest.approx(750, rel=0.1)


def test_a_rare_class_keeps_its_extra_weight():
    rare = np.arange(1500) < 45
    weight = np.where(rare, 10.0, 1.0)
    np.testing.assert_allclose(effective(X + 30 * rare[:, None], weight)[0], kish(weight))
    np.testing.assert_allclose(effective(X, weight, label=rare.astype(int))[0], kish(weight))


def test_histograms_and_chance_ties_count_in_full(rng):
    x = blobs(30_000)[0]
    counts, *edges = np.histogram2d(*x.T, 30)
    cells = np.stack(np.meshgrid(edges[0][1:], edges[1][1:], indexing="ij"), -1).reshape(-1, 2)
    whole = (3 * x).round()
    colours = np.clip(128 + 40 * rng.standard_normal((9000, 3)), 0, 255).round()
    for rows, weight in [
        histogram(x[:, 0], 40),
        histogram(x[:, 0], np.linspace(-1, 9, 60)),
        histogram(np.exp(x[:, 0] / 4), np.geomspace(0.4, 20, 100)),
        histogram(x[:, 0], np.quantile(x[:, 0], np.linspace(0, 1, 41))),
        (cells, counts.ravel()),
        (np.column_stack([whole, whole.sum(1)]), np.ones(30_000)),
        (rng.random((3000, 8)) < 0.1, np.ones(3000)),
        (rng.poisson(20, (500, 2)) * (rng.random((500, 1)) < 0.7), np.ones(500)),
        (colours, np.where(np.arange(9000) < 20, 50, 1)),
    ]:
        np.testing.assert_array_equal(effective(rows, weight)[0], weight)


def test_rows_that_tie_because_their_continuous_cell_is_missing_count_in_full():
    x = np.column_stack([with_holes(X[:, 0], 0.3), Z % 2])
    assert (effective(x)[0] == 1).all()


@pytest.mark.parametrize("room", [2**16, 2**9])
@pytest.mark.parametrize("decimals", [9, 1])
@pytest.mark.parametrize("most", [1, 5])
def test_counts_equal_repeats_in_any_order_even_beyond_the_tally(
    room, decimals, most, rng, monkeypatch
):
    monkeypatch.setattr(tally, "MOST_TALLIED", room)
    x, weight = X.round(decimals), rng.integers(0, most + 1, 1500)
    weight[:3] = 400
    row = rng.permutation(np.arange(1500).repeat(weight))
    found = effective(x, weight)[0]
    np.testing.assert_allclose(np.bincount(row, effective(x[row])[0], 1500), found)
    assert found.max() < 5 or (decimals, most) == (1, 5)


def test_many_repeats_give_the_fit_of_their_weights_streamed_too(rng):
    weight = rng.integers(20, 60, 150)
    repeated = rng.permutation(X[:150].repeat(weight, 0))
    one = ppmix.fit(X[:150], sample_weight=weight)
    other = ppmix.fit(lambda: iter(np.array_split(repeated, 3)))
    assert one.n_components == 3
    assert other.path == pytest.approx(one.path, abs=1e-4)
    assert ppmix.compare([one, other]).entries[1].difference == pytest.approx(0, abs=1e-4)


def test_path_evidence_and_intervals_are_those_of_the_distinct_rows():
    plain = ppmix.fit(X[:200])
    for x, weight in [(X[:200], np.full(200, 5)), (with_piles(X[:200], 4), None)]:
        fit = ppmix.fit(x, sample_weight=weight)
        assert fit.path[3] == pytest.approx(fit.log_evidence) == pytest.approx(plain.log_evidence)
        np.testing.assert_allclose(fit.intervals().means, plain.intervals().means, atol=1e-3)


def test_every_model_gets_the_same_weights():
    x = with_piles(X[:200].round(2), 4)
    models = [dnw(), dnw(resolution=None), student_t(5, scatter=1.0)]
    fits = [ppmix.fit(x, model, n_components=3) for model in models]
    assert ppmix.compare(fits).by == "log_evidence"
    table = ppmix.select(x, family="gaussian", covariance="tied", noise=False, weighting="counts")
    assert table.best.counts.sum() == pytest.approx(320)


def test_intervals_cover_under_sampling_weights():
    covered = []
    for rng in np.random.default_rng(7).spawn(200):
        x, weight = rng.standard_normal(300), 800 * rng.lognormal(0, 0.8, 300)
        fit = ppmix.fit(x, sample_weight=weight, n_components=1, init=[[0.0]], search="prune")
        ends = fit.intervals()
        low, high = np.array([ends.means[0, 0], ends.sds[0, 0]]).T
        covered.append((low < [0, 1]) & (high > [0, 1]))
    np.testing.assert_allclose(np.mean(covered, 0), 0.9, atol=0.05)


def log_joint(fit, x):
    with scoped():
        at = fit.declaration.guide.values()
        return float(jax.jit(lambda x: log_density(fit.model, (x,), {}, at)[0])(x))


@pytest.mark.parametrize("weighted", [False, True])
def test_a_fit_to_copies_loads_whole(weighted, tmp_path, rng):
    x = with_piles(with_holes(X[:150], 0.1), 3)
    given = {"sample_weight": rng.uniform(1, 2, 240)} if weighted else {}
    fit = ppmix.fit(x, n_components=3, **given)
    fit.save(tmp_path / "fit.ppmix")
    loaded = ppmix.load(tmp_path / "fit.ppmix", **given)
    np.testing.assert_array_equal(loaded.declaration.weight, fit.declaration.weight)
    assert loaded.declaration.weight.sum() == pytest.approx(fit.counts.sum())
    now, then = (one.to_arviz(x, 20).posterior["means"] for one in (loaded, fit))
    np.testing.assert_array_equal(now, then)
    assert loaded.diagnose(x if weighted else x[::-1], 400).khat < 1
    with pytest.raises(ValueError, match="not the fitted rows"):
        loaded.diagnose(x + 1)
    with pytest.raises(ValueError, match="were fitted as"):
        ppmix.load(tmp_path / "fit.ppmix", weighting="counts" if weighted else "sampling")


def test_a_fit_of_format_1_keeps_its_weights_in_full():
    path = Path(__file__).with_name("format_1") / "labels.ppmix"
    fit = ppmix.load(path, labels=saved_fits.LABELS, sample_weight=saved_fits.WEIGHTS)
    found = fit.to_arviz(saved_fits.X, 5).constant_data["sample_weight"]
    np.testing.assert_array_equal(found, saved_fits.WEIGHTS[found.row])
    np.testing.assert_array_equal(np.bincount(found.row), saved_fits.WEIGHTS)


def test_the_numpyro_model_has_the_effective_weights():
    x = with_piles(X[:150], 3)
    copied, plain = (ppmix.fit(rows, n_components=3) for rows in (x, X[:150]))
    assert log_joint(copied, x) == pytest.approx(log_joint(plain, X[:150]), abs=0.01)
