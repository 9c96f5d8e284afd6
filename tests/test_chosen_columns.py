"""`cdf` and `quantile` of some of the columns."""

import numpy as np
import pandas as pd
import pytest
from support import blobs

import ppmix


def test_cdf_takes_what_quantile_gives():
    x, z = blobs()
    frame = pd.DataFrame({"a": x[:, 0], "kind": np.array(list("uvw"))[z], "b": x[:, 1]})
    fit = ppmix.fit(frame, n_components=3)
    q = np.array([[0.2, 0.2], [0.7, 0.7]])
    values = fit.quantile(q[:, 0], ["b", "a"])
    assert np.allclose(fit.cdf(values, ["b", "a"]), q)
    assert np.allclose(fit.cdf(values[:, 0], ["b"]), q[:, :1])
    assert np.array_equal(fit.cdf(frame[["a", "b"]], ["b", "a"]), fit.cdf(frame, ["b", "a"]))
    with pytest.raises(ValueError, match="lacks"):
        fit.cdf(frame[["a"]], ["b"])
    with pytest.raises(ValueError, match="columns is empty"):
        fit.quantile(0.5, [])
