"""Sweeping by regions gives the statistics of a sweep of every row under every component."""

import numpy as np
import pytest
from support import with_holes

import ppmix
from ppmix._sweep import regions, slabs
from ppmix._sweep.data_pass import DataPass
from ppmix._util import blocks
from ppmix.data.rows import Rows
from ppmix.families import Elliptical
from ppmix.guides import Components

K, D = 40, 3


@pytest.fixture(autouse=True)
def regions_for_few_rows(monkeypatch):
    monkeypatch.setattr(regions, "_OVERHEAD", 1000)


def scattered(rng, n, spread):
    means = spread * rng.standard_normal((K, D))
    return means[rng.integers(K, size=n)] + rng.standard_normal((n, D)), means


def moved(at, rng):
    """Mostly a small step; at times a jump, a widening, a deletion or a copy, in any order."""
    k = len(at.weight)
    mean = at.mean + 0.1 * rng.standard_normal(at.mean.shape)
    precision = at.precision * rng.lognormal(0, 0.1, (k, 1, 1, 1))
    order, (j, other) = rng.permutation(k), rng.integers(k, size=2)
    match rng.integers(8):
        case 0:
            mean[j] = mean[other] + 3
        case 1:
            precision[j] /= 100
        case 2:
            order = order[1:]
        case 3:
            order = np.r_[order, j]
    return Components.gaussian(np.full(len(order), 1 / len(order)), mean[order], precision[order])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("size", "has_holes"), [(D, False), (1, False), (D, True)])
def test_regions_lose_nothing_as_components_move(seed, size, has_holes):
    rng = np.random.default_rng(seed)
    x, means = scattered(rng, 1500, 25)
    x = with_holes(x) if has_holes else x
    rows, family = Rows(x, rng.uniform(0.5, 2, len(x))), Elliptical(D, size)
    at = Components.gaussian(np.full(K, 1 / K), means, blocks.from_diagonal(np.ones((K, D)), size))
    by_regions, plain = DataPass(rows, family), DataPass(rows, family, slabs.EAGER)
    for _ in range(12):
        by_regions(at)
    if not has_holes:
        assert by_regions._regions.share < 0.4
    for _ in range(15):
        at = moved(at, rng)
        got, expected = by_regions(at), plain(at)
        for name in ("value", "count", "share", "first", "second", "total"):
            np.testing.assert_allclose(getattr(got, name), getattr(expected, name), 1e-8, 1e-6)


def assert_regions_follow(rows, before, after):
    by_regions, plain = (DataPass(rows, Elliptical(D, D), how) for how in (None, slabs.EAGER))
    for _ in range(12):
        by_regions(before)
    assert by_regions._regions.share < 0.4
    np.testing.assert_allclose(by_regions(after).count, plain(after).count, 1e-8, 1e-12)


@pytest.mark.parametrize("shape", [None, np.full(K, 500.0)])
def test_regions_follow_tails_that_grow_heavy(rng, shape):
    x, means = scattered(rng, 1500, 25)
    x += rng.standard_t(3, x.shape)  # so that no region's value falls
    at = Components.gaussian(np.full(K, 1 / K), means, np.tile(np.eye(D), (K, 1, 1, 1)))
    heavy = at._replace(shape=np.ones(K), rate=np.ones(K))
    assert_regions_follow(Rows(x), at._replace(shape=shape, rate=shape), heavy)


def test_rows_of_tiny_weight_find_a_far_component_when_theirs_is_gone(rng):
    x, means = scattered(rng, 1500, 25)
    at = Components.gaussian(np.full(K, 1 / K), means, np.tile(np.eye(D), (K, 1, 1, 1)))
    assert_regions_follow(Rows(x, np.full(len(x), 1e-5)), at, at.take(np.arange(10, K)))


def test_regions_are_given_up_where_every_component_reaches_every_row(rng):
    x, means = scattered(rng, 1500, 1)
    at = Components.gaussian(np.full(K, 1 / K), means, np.tile(np.eye(D), (K, 1, 1, 1)))
    data = DataPass(Rows(x), Elliptical(D, D))
    for _ in range(13):
        data(at)
    assert data._regions is None


def test_a_fit_is_the_same_without_regions(rng, monkeypatch):
    x = np.vstack([scattered(rng, 1500, 25)[0], rng.uniform(-70, 70, (50, D))])
    model = ppmix.models.dnw(noise=True)
    fit = ppmix.fit(x, model)
    monkeypatch.setattr(regions, "_OVERHEAD", np.inf)
    plain = ppmix.fit(x, model)
    assert fit.n_components == plain.n_components >= 32
    assert fit.elbo == pytest.approx(plain.elbo, abs=1e-3)
