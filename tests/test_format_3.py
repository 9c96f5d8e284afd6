"""Files of format 3 give what their fits gave before they were saved."""

import json
from pathlib import Path

import numpy as np
import numpyro
import pytest
from saved_fits import NEW_IN_FORMAT_3

import ppmix
from ppmix._util.isolation import scoped
from ppmix.data.extras import NAMES

FOLDER = Path(__file__).with_name("format_3")


def figures(fit, kind):
    given = NEW_IN_FORMAT_3[kind]
    x, extras = given["x"], {name: given[name] for name in NAMES if name in given}
    with scoped():
        model = numpyro.handlers.substitute(fit.model, fit.declaration.guide.values())
        log_joint = numpyro.infer.util.log_density(model, (x,), extras, {})[0]
    return {
        "score_samples": fit.score_samples(x, **extras)[::20],
        "predict_proba": fit.predict_proba(x, **extras)[::20],
        "penalty": fit.declaration.guide.penalty(),
        "log_joint": float(log_joint),
        **fit.parameters,
    }


@pytest.mark.parametrize("kind", NEW_IN_FORMAT_3)
def test_format_3_still_opens(kind):
    expected = json.loads((FOLDER / "expected.json").read_text())[kind]
    given = {"model": NEW_IN_FORMAT_3[kind]["model"]} if kind == "autodiff" else {}
    fit = ppmix.load(FOLDER / f"{kind}.ppmix", **given)
    found = figures(fit, kind)
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, rtol=1e-6, atol=1e-12, err_msg=name)
    low, high = fit.intervals().weights.T
    assert (low < fit.weights).all() and (fit.weights < high).all()
