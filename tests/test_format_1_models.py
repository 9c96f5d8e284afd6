"""A model that is handed back to a fit of format 1 means what it did when it was fitted."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from reread_models import REREAD, Derived, Plain, guide_draw, log_joint

import ppmix

FORMAT_1 = Path(__file__).with_name("format_1")
EXPECTED = json.loads((FORMAT_1 / "reread.json").read_text())


def saved_again(kind, folder):
    """Today's format and a pickle must both keep what the model meant."""
    x, model = REREAD[kind]
    ppmix.load(FORMAT_1 / f"{kind}.ppmix").save(folder / "again.ppmix")
    fit = pickle.loads(pickle.dumps(ppmix.load(folder / "again.ppmix", model=model)))
    assert fit.model_name == EXPECTED[kind]["name"]
    return fit, x


def test_the_guide_of_a_bounded_prior_draws_as_in_the_release(tmp_path):
    found = guide_draw(*saved_again("own-bounded", tmp_path))
    assert found == pytest.approx(EXPECTED["own-bounded"]["guide_draw"], rel=1e-8)


def test_a_fit_beyond_the_bounds_of_its_prior_says_so():
    with pytest.warns(UserWarning, match="site 'a' outside the bounds"):
        ppmix.load(FORMAT_1 / "own-out-of-bounds.ppmix", model=REREAD["own-out-of-bounds"][1])


@pytest.mark.parametrize("kind", ["subclass-rounded", "subclass-noise", "subclass-of-dnw"])
def test_a_subclass_has_the_density_that_was_fitted(kind, tmp_path):
    found = log_joint(*saved_again(kind, tmp_path))
    assert found == pytest.approx(EXPECTED[kind]["log_joint"], rel=1e-8)


@pytest.mark.parametrize("kind", ["subclass-rounded", "subclass-noise"])
def test_the_draws_are_those_of_the_release(kind):
    x, model = REREAD[kind]
    fit = ppmix.load(FORMAT_1 / f"{kind}.ppmix", model=model)
    weights = fit.to_arviz(x, 20, seed=0).posterior["weights"].values
    np.testing.assert_allclose(weights.mean((0, 1)), EXPECTED[kind]["mean_weights"], rtol=1e-5)


@pytest.mark.parametrize(
    "other", [Plain(), Derived(mean=np.zeros(2)), Derived(noise=True, mean=np.ones(2))]
)
def test_another_subclass_is_still_refused(other):
    with pytest.raises(ValueError, match="not the model that was fitted"):
        ppmix.load(FORMAT_1 / "subclass-of-dnw.ppmix", model=other)
