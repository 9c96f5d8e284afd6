"""Features that work alone, used together."""

import numpy as np
import pytest

import ppmix
from ppmix.data.ties import has_heap


def field_and_clump(rng, width, size=60):
    return np.vstack([rng.normal(0, 50, (800, 2)), rng.normal(20, width, (size, 2))])


def assert_the_clump_is_fitted(fit, clump):
    assert fit.n_components == 2
    fitted = np.sqrt(fit.covariances[fit.counts.argmin()].diagonal())
    np.testing.assert_allclose(fitted, clump.std(0), rtol=0.2)


@pytest.mark.parametrize("width", [1e-2, 5e-4])
def test_a_very_tight_cluster_keeps_its_width_and_leaves_the_field_whole(width, rng):
    x = field_and_clump(rng, width)
    assert_the_clump_is_fitted(ppmix.fit(x), x[-60:])


def test_a_tight_cluster_on_a_fine_grid_is_not_blurred_as_a_heap(rng):
    x = field_and_clump(rng, 0.04).round(2)
    fit = ppmix.fit(x)
    assert fit.resolution is None
    assert_the_clump_is_fitted(fit, x[-60:])


def test_a_heap_is_found_beside_a_tight_cluster_or_another_heap(rng):
    column = field_and_clump(rng, 0.04, size=200).round(2)[:, 0]
    assert not has_heap(column)
    assert has_heap(np.r_[column, np.zeros(12)])
    assert has_heap(np.r_[column, np.full(12, -999), np.full(12, -998)])


def test_durations_of_seconds_are_fitted_over_years_of_start_times(rng):
    start = 1.6e9 + rng.uniform(0, 3.15e8, 1000)
    fit = ppmix.fit(np.column_stack([start, start + rng.normal(600, 5, 1000)]))
    np.testing.assert_allclose(np.sqrt(fit.covariances @ [1, -1] @ [1, -1]), 5, rtol=0.35)


@pytest.mark.parametrize("objective", ["vb", "mml", "byy"])
def test_one_row_of_great_sampling_weight_is_no_cluster(objective):
    rng = np.random.default_rng(17)
    x = rng.standard_normal((1000, 2))
    fit = ppmix.fit(x, objective=objective, sample_weight=rng.lognormal(0, 2, len(x)))
    assert fit.n_components == 1


def test_no_note_blames_the_floor_for_a_width_that_was_learned(rng):
    fit = ppmix.fit(field_and_clump(rng, 0.1))
    assert fit.n_components == 2 and not fit.notes
