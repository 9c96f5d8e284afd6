"""Files of formats 3 and 4 give what their fits gave before they were saved."""

import json
from pathlib import Path

import numpy as np
import numpyro
import pytest
from saved_fits import NEW_IN_FORMAT_3, NEW_IN_FORMAT_4

import ppmix
from ppmix._util.isolation import scoped
from ppmix.data.extras import NAMES

NEW_IN = {"format_3": NEW_IN_FORMAT_3, "format_4": NEW_IN_FORMAT_4}


def figures(fit, given):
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


@pytest.mark.parametrize(("format", "kind"), [(f, kind) for f in NEW_IN for kind in NEW_IN[f]])
def test_a_saved_fit_still_opens(format, kind):
    folder, given = Path(__file__).with_name(format), NEW_IN[format][kind]
    expected = json.loads((folder / "expected.json").read_text())[kind]
    own = {"model": given["model"]} if kind == "autodiff" else {}
    fit = ppmix.load(folder / f"{kind}.ppmix", **own)
    found = figures(fit, given)
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, rtol=1e-6, atol=1e-12, err_msg=name)
    if not kind.startswith("factor"):  # whose intervals need the rows
        low, high = fit.intervals().weights.T
        assert (low < fit.weights).all() and (fit.weights < high).all()
