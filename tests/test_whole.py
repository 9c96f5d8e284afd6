"""A GPU's one call on all the rows, forced on the CPU, beside NumPy's pass."""

import jax
import numpy as np
import pytest
from support import blobs, with_holes

import ppmix
from ppmix._sweep import data_pass, programs, slabs, whole

X, Z = blobs(600)
START = {"n_components": 3, "init": X[:3], "tol": 0, "max_iter": 3}


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """A fit in that layout, and the arguments of each call of its program."""
    program = whole.program

    def fit(x, room=2**20, **options):
        calls = []
        layout = slabs.ACCELERATOR._replace(
            devices=programs.compiled_layout().devices, whole_cells=room
        )
        with monkeypatch.context() as patch:
            patch.setattr(whole, "FEWEST_ROWS", 0)
            patch.setattr(whole, "program", lambda *a: calls.append(a) or program(*a))
            patch.setattr(data_pass, "_layout", lambda *_: layout)
            # The chunked pass has tests of its own, and runs on NumPy here.
            cut = data_pass.DataPass._cut
            patch.setattr(data_pass.DataPass, "_cut", lambda self, *_: cut(self, slabs.EAGER))
            return ppmix.fit(x, **START | options), calls

    return fit


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"objective": "byy", "model": ppmix.models.dnw(covariance="tied")},
        {
            "sample_weight": np.random.default_rng(0).integers(3, size=len(X)),
            "labels": np.where(np.arange(len(X)) < 50, Z, np.nan),
            "groups": np.arange(len(X)) % 4,
        },
    ],
)
def test_same_fit(options, as_on_a_gpu):
    fit, calls = as_on_a_gpu(X + 1e6, **options, init=X[:3] + 1e6)
    expected = ppmix.fit(X + 1e6, **START | options | {"init": X[:3] + 1e6})
    assert len(calls) >= 3
    for name in ("history", "weights", "means", "covariances"):
        np.testing.assert_allclose(getattr(fit, name), getattr(expected, name), 1e-9, 1e-8)


def test_the_program_is_two_products_and_no_loop(as_on_a_gpu):
    _, calls = as_on_a_gpu(X)
    assert calls[0][-1].columns is calls[1][-1].columns
    assert calls[0][-1].columns.shape == (3, len(X))
    with jax.enable_x64(True):
        text = str(whole.program.trace(*calls[0]).jaxpr)
    assert text.count("dot_general") == 2
    assert "while" not in text
    assert "scan" not in text
    assert f"[{len(X)},2]" not in text


def test_a_jax_array_is_laid_out_where_it_lies(as_on_a_gpu, monkeypatch):
    x = jax.numpy.asarray(X, np.float32)
    given = []
    as_columns = whole._as_columns
    monkeypatch.setattr(whole, "_as_columns", lambda x, n: given.append(x) or as_columns(x, n))
    monkeypatch.setattr("ppmix._search.driver.SAMPLE_SIZE", 100)
    fit, _ = as_on_a_gpu(x)
    assert given[0] is x
    np.testing.assert_allclose(fit.history, ppmix.fit(np.asarray(x), **START).history, 1e-10)


@pytest.mark.parametrize(
    ("x", "options"),
    [
        (X, {"room": 12 * len(X) - 1}),  # 6 features, and twice 3 components
        (with_holes(X, 0.1), {}),
        (X, {"model": ppmix.models.dnw(covariance="diag")}),
        (X, {"model": ppmix.models.dnw(noise=True)}),
    ],
)
def test_other_shapes_are_cut_into_chunks(x, options, as_on_a_gpu):
    assert not as_on_a_gpu(x, **options)[1]
