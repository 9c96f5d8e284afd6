"""Many ratings that measure a few traits stay numbers, and those of latent classes do not."""

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score as ari

import ppmix


def questionnaire(rng, n, d, k):
    """Items from 1 to 5, eight to a trait."""
    z = np.arange(n) % k
    traits = rng.normal(size=(n, d // 8))[:, np.arange(d) % (d // 8)]
    latent = rng.normal(0.3, 0.9, (k, d))[z] + 0.9 * traits + 0.75 * rng.normal(size=(n, d))
    return np.clip(np.round(latent + 3), 1, 5), z


def n_categories(fit):
    return list(fit.kinds.values()).count("categorical")


@pytest.mark.parametrize("n, d, k", [(500, 16, 1), (600, 40, 1), (600, 40, 3), (200, 160, 3)])
def test_no_components_are_strung_along_a_trait(n, d, k, rng):
    x, z = questionnaire(rng, n, d, k)
    x[rng.random(x.shape) < 0.01] = np.nan
    fit = ppmix.fit(x)
    assert fit.n_components == k and ari(z, fit.predict(x)) > 0.95


def test_an_unrelated_code_beside_them_is_still_a_category(rng):
    x = np.column_stack([questionnaire(rng, 600, 16, 1)[0], rng.integers(5, size=600)])
    assert ppmix.fit(x).kinds[16] == "categorical"


def test_latent_classes_keep_their_categories(rng):
    z = np.arange(600) % 6
    usual, stray = rng.integers(5, size=(6, 20))[z], rng.integers(5, size=(600, 20))
    x = np.where(rng.random((600, 20)) < 0.95, usual, stray)
    fit = ppmix.fit(x)
    assert n_categories(fit) == 20 and ari(z, fit.predict(x)) == 1
