"""Files of format 2 open as they were saved. Never write them again: mend the reader."""

import json
from pathlib import Path

import numpy as np
import own_family
import pytest
from saved_fits import NEW_IN_FORMAT_2
from test_saving import log_joint

import ppmix

FOLDER = Path(__file__).with_name("format_2")


def figures(fit, kind):
    x = NEW_IN_FORMAT_2[kind]["x"]
    found = {
        "score_samples": fit.score_samples(x[-4:]),
        "predict_proba": fit.predict_proba(x[-4:]),
        "covariances": fit.covariances,
        "penalty": fit.declaration.guide.penalty(),
        "log_joint": log_joint(fit, x),
    }
    return found if kind == "own-family" else found | {"intervals": fit.intervals().sds}


@pytest.mark.parametrize("kind", NEW_IN_FORMAT_2)
def test_format_2_still_opens(kind):
    expected = json.loads((FOLDER / "expected.json").read_text())[kind]
    given = {k: v for k, v in NEW_IN_FORMAT_2[kind].items() if k in ("labels", "sample_weight")}
    if kind == "own-family":
        given["model"] = own_family.example()["model"]
    with own_family.registered():
        found = figures(ppmix.load(FOLDER / f"{kind}.ppmix", **given), kind)
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, rtol=1e-6, atol=1e-12, err_msg=name)
