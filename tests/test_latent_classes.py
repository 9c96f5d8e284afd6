"""The moves among latent classes: their merits against Polya's urn, and what they find."""

from math import factorial

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score as ari

import ppmix
from ppmix._search import level_moves
from ppmix._search.settings import SETTINGS
from ppmix.models import dnw


def latent_classes(sizes, n_columns, rng):
    probabilities = rng.dirichlet(np.full(3, 0.3), (len(sizes), n_columns))
    z = np.arange(len(sizes)).repeat(sizes)
    codes = (rng.random((len(z), n_columns, 1)) > probabilities[z].cumsum(2)).sum(2)
    return pd.DataFrame(codes, dtype="category"), z


def urn(draws, balls):
    """ln p(draws), one after another. A draw beyond the colours is missing."""
    balls, log_p = np.array(balls, float), 0.0
    for colour in draws[draws < len(balls)]:
        log_p += np.log(balls[colour] / balls.sum())
        balls[colour] += 1
    return log_p


def log_evidence(sketch, z):
    """Of the sketch's rows with the unnamed classes z, under a flat prior on the weights."""
    prior, sizes, k = sketch.factor.prior(), sketch.factor.sizes, z.max() + 1
    log_p = urn(z, np.ones(k)) + np.log(factorial(k))
    for levels, size, end in zip(sketch.levels.T, sizes, sizes.cumsum()):
        log_p += sum(urn(levels[z == j] - end + size, prior[end - size : end]) for j in range(k))
    return log_p


def test_the_merits_of_a_merge_and_a_split_are_changes_in_the_evidence(rng, monkeypatch):
    sketches, edited = {}, level_moves.LevelSketch.edited

    def remembered(sketch, edits):
        sketches[len(sketch.count)] = sketch
        return edited(sketch, edits)

    monkeypatch.setattr(level_moves.LevelSketch, "edited", remembered)
    frame = latent_classes([70, 50], 40, rng)[0]
    frame = frame.mask(rng.random(frame.shape) < 0.1)
    assert ppmix.fit(frame).n_components == 2
    two = sketches[2]
    z = two.logits.argmax(0)
    gain = log_evidence(two, z) - log_evidence(two, 0 * z)
    (merge,) = (edit for edit in level_moves.shrinks(two) if len(edit.old) == 2)
    assert merge.merit == pytest.approx(-gain, abs=1e-3)

    merged = two.sample(two.edited([merge]))
    one = level_moves.LevelSketch(merged, two.sample, two.starts, two.factor)
    assert level_moves.splits(one)[0].merit == pytest.approx(gain, abs=1e-3)


@pytest.mark.parametrize("move", ["splits", "births", "clumps"])
def test_each_move_alone_finds_a_small_class(move, rng, monkeypatch):
    monkeypatch.setattr(SETTINGS, "moves", (move,))
    frame, z = latent_classes([300, 300, 40], 25, rng)
    fit = ppmix.fit(frame, init=np.minimum(z, 1))
    assert fit.n_components == 3 and ari(z, fit.predict(frame)) > 0.99


def test_more_classes_are_found_than_the_search_starts_with(rng):
    frame, z = latent_classes([30] * (SETTINGS.first_k + 5), 30, rng)
    fit = ppmix.fit(frame)
    assert fit.n_components == z.max() + 1 and ari(z, fit.predict(frame)) > 0.99


def test_classes_are_found_beside_noise_and_in_groups(rng):
    frame, z = latent_classes([150, 150, 60], 25, rng)
    groups = np.where(z == 2, 0, rng.integers(3, size=len(z)))
    fit = ppmix.fit(frame, dnw(noise=True), groups=groups)
    assert fit.n_components == 3 and ari(z, fit.predict(frame, groups=groups)) > 0.95


def test_the_search_ends_where_a_score_has_no_digits_for_a_nat(rng):
    frame = latent_classes([30, 30, 30], 6, rng)[0]
    weight = np.full(len(frame), 1e16)
    fit = ppmix.fit(frame, sample_weight=weight, weighting="counts", max_components=3)
    assert fit.n_components == 3
