"""Columns that show one category twice."""

import numpy as np
import pandas as pd
import pytest

import ppmix

RNG = np.random.default_rng(0)
Z, LEVEL = RNG.integers(2, size=300), RNG.integers(4, size=300)
PLAIN = pd.DataFrame(6 * Z[:, None] + RNG.normal(size=(300, 2)), columns=["u", "v"])
TEXT = pd.Series(np.array(list("abcd"))[LEVEL])
DUMMIES = pd.get_dummies(TEXT)
UNSORTED = np.array([30, 7, 101, 2])[LEVEL]
CASES = {
    "a code beside its dummies": (DUMMIES, LEVEL + 1),
    "beside all dummies but one": (DUMMIES.iloc[:, 1:], UNSORTED),
    "text beside its dummies": (DUMMIES, TEXT),
    "text twice": (TEXT.to_frame("t"), TEXT.mask(RNG.random(300) < 0.1)),
    "under other names": (TEXT.to_frame("t"), np.array(list("zamb"))[LEVEL]),
    "a code beside its text": (TEXT.to_frame("t"), 2 * LEVEL),
    "in no order": (TEXT.to_frame("t"), UNSORTED),
}


@pytest.mark.parametrize(("category", "copy"), CASES.values(), ids=CASES)
def test_a_recoding_is_set_aside_and_follows_its_category(category, copy):
    once = PLAIN.join(category)
    x = once.assign(copy=copy)
    fit, expected = ppmix.fit(x, max_components=4), ppmix.fit(once, n_components=2)
    assert fit.n_components == 2 and "Set aside column 'copy'" in fit.notes[0]
    np.testing.assert_allclose(fit.score_samples(x), expected.score_samples(once), atol=0.01)
    drawn = pd.DataFrame(fit.sample(50, seed=0), columns=x.columns).iloc[:, 2:]
    assert {*map(tuple, drawn.to_numpy())} == {*map(tuple, x.dropna().iloc[:, 2:].to_numpy())}


def test_one_row_that_disagrees_keeps_both_and_so_does_a_chance_agreement():
    other = TEXT.where(TEXT.index > 0, "b" if TEXT[0] == "a" else "a")
    rare = np.where(TEXT.index == 5, "yes", "no")
    fit = ppmix.fit(PLAIN.assign(t=TEXT, s=other, p=rare, q=rare), n_components=1)
    assert list(fit.level_probabilities) == ["t", "s", "p", "q"]


def test_beside_covariates_and_in_a_stream():
    x = PLAIN.assign(t=TEXT, copy=UNSORTED)
    fit = ppmix.fit(lambda: iter([x[:100], x[100:]]), covariates=np.sin(x.index), max_components=4)
    assert fit.n_components == 2 and "Set aside column 'copy'" in fit.notes[0]
