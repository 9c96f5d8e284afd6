"""Rows that are read in batches give the fit that they give in memory."""

import tracemalloc

import duckdb
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from support import blobs, with_holes

import ppmix
from ppmix._sweep import data_pass, slabs
from ppmix.data import files, sources

X, Z = blobs(9000)
QUICK = {"n_components": 3, "tol": 0, "max_iter": 3}


@pytest.fixture(autouse=True)
def many_pieces(monkeypatch):
    for module in (sources, files):
        monkeypatch.setattr(module, "PIECE_CELLS", 5000)
    monkeypatch.setattr(sources, "MOST_KEPT_CELLS", 0)
    monkeypatch.setattr(data_pass, "MOST_EAGER_ROWS", 8192)


def write_parquet(path, frame):
    duckdb.connect().from_df(frame).write_parquet(str(path))
    return path


def write_npy(path, x):
    np.save(path, x)
    return path


def frame_of(x):
    return pd.DataFrame(x, columns=["a", 'b "2"'])


class Again:
    """Yields one buffer over and over, as loaders do."""

    def __init__(self, x):
        self.x = x

    def __iter__(self):
        buffer = np.empty((1000, 2))
        yield buffer[:0]
        for part in np.split(self.x, 9):
            buffer[:] = part
            yield buffer


def folder(x, where):
    for number, part in enumerate(np.array_split(x, 3)):
        write_parquet(where / f"part-{number}.parquet", frame_of(part))
    return where


SOURCES = {
    "memmap": lambda x, where: np.load(write_npy(where / "x.npy", x), mmap_mode="r"),
    "npy files": lambda x, where: [
        str(write_npy(where / f"{i}.npy", part)) for i, part in enumerate(np.array_split(x, 4))
    ],
    "parquet": lambda x, where: write_parquet(where / "it's [1].parquet", frame_of(x)),
    "folder": folder,
    "iterable": lambda x, where: Again(x),
    "function": lambda x, where: lambda: iter(np.array_split(x, 7)),
    "frames": lambda x, where: [frame_of(x[:10]), frame_of(x[10:]).iloc[:, ::-1]],
}


@pytest.mark.parametrize("kind", SOURCES)
def test_same_fit_and_predictions_as_in_memory(kind, tmp_path):
    source = SOURCES[kind](X, tmp_path)
    expected, fit = ppmix.fit(X, **QUICK), ppmix.fit(source, **QUICK)
    np.testing.assert_array_equal(fit.history, expected.history)
    np.testing.assert_array_equal(fit.covariances, expected.covariances)
    np.testing.assert_array_equal(fit.predict_proba(source), expected.predict_proba(X))


def test_search_with_labels_weights_and_missing_cells(tmp_path, rng):
    x = with_holes(X, 0.1)
    source = SOURCES["parquet"](x, tmp_path)
    options = {
        "model": ppmix.models.dnw(covariance="diag"),
        "labels": np.where(np.arange(len(x)) < 50, Z, np.nan),
        "sample_weight": rng.integers(3, size=len(x)),
    }
    expected, fit = ppmix.fit(x, **options), ppmix.fit(source, **options)
    assert fit.columns == ("a", 'b "2"')
    assert fit.path == expected.path
    np.testing.assert_array_equal(fit.impute(source), expected.impute(x))


def test_memory_does_not_grow_with_the_rows(tmp_path, monkeypatch):
    # How many slabs are in flight at the peak is up to the threads, so each must weigh little.
    monkeypatch.setattr(slabs, "CPU", slabs.CPU._replace(slab_cells=2**15))
    x = np.load(write_npy(tmp_path / "x.npy", blobs(3_000_000)[0]), mmap_mode="r")
    ppmix.fit(X, **QUICK)
    peaks = []
    for rows in (x[:200_000], x):
        tracemalloc.start()
        ppmix.fit(rows, **QUICK)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < x.nbytes / 3


def test_columns_of_a_file_are_chosen_by_name(tmp_path):
    path = write_parquet(tmp_path / "x.parquet", frame_of(X).assign(id=pd.Timestamp(0)))
    with pytest.raises(TypeError, match=r"x\.parquet: column 'id' is not numeric"):
        ppmix.fit(path)
    with pytest.raises(ValueError, match=r"lacks the columns \['c'\]"):
        ppmix.fit(ppmix.Files(path, columns=["a", "c"]))
    fit = ppmix.fit(ppmix.Files(path, columns=['b "2"', "a"]), **QUICK)
    np.testing.assert_array_equal(fit.predict(path), fit.predict(X[:, ::-1]))


def changing(*later):
    readings = iter([[X], later])
    return lambda: iter(next(readings))


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        (iter([X]), TypeError, "read only once"),
        (lambda: iter([]), ValueError, "source of batches is empty"),
        (lambda: X, TypeError, "must return an iterator"),
        (lambda: iter(X), ValueError, r"batch 0 of x: a batch has shape \(n, d\)"),
        ([X, X[:, :1]], ValueError, r"columns of batch 1 of x are \[0\]"),
        ([frame_of(X), frame_of(X).rename(columns={"a": "c"})], ValueError, r"batch 1 .*'c'"),
        ([X, X * [1, np.inf]], ValueError, "infinite in row 9000, column 1"),
        (changing(), ValueError, "later reading: it has fewer rows"),
        (changing(X, X), ValueError, "later reading: it has more rows"),
        (changing(X[:-2], X[:-3:-1]), ValueError, "later reading, within rows 7,500 to 8,999"),
        ("absent.parquet", ValueError, "no file 'absent.parquet'"),
        (__file__, ValueError, r"Only \.parquet and \.npy"),
    ],
)
def test_bad_sources(source, error, message):
    with pytest.raises(error, match=message):
        ppmix.fit(source)


@pytest.mark.parametrize("name", ["x.npy", "x.parquet"])
def test_a_damaged_file_is_named(name, tmp_path):
    (tmp_path / name).write_text("not what its name says")
    with pytest.raises(ValueError, match=name):
        ppmix.fit(tmp_path / name)


def own_model(centre=lambda x: np.zeros(2), concentration=lambda x: 1.0):
    def model(x, k):
        weights = numpyro.sample("weights", dist.Dirichlet(np.full(k, concentration(x))))
        with numpyro.plate("components", k):
            precisions = numpyro.sample("precisions", dist.Wishart(4.0, np.eye(2)))
            means = numpyro.sample(
                "means", dist.MultivariateNormal(centre(x), precision_matrix=0.1 * precisions)
            )
        components = dist.MultivariateNormal(means, precision_matrix=precisions)
        with numpyro.plate("rows", len(x)):
            numpyro.sample(
                "x", dist.MixtureSameFamily(dist.Categorical(weights), components), obs=x
            )

    return model


def test_a_users_model_works_without_loading_the_rows(monkeypatch):
    monkeypatch.delattr(sources.Source, "__array__")
    fit = ppmix.fit(Again(X), own_model(), **QUICK)
    assert fit.elbo == ppmix.fit(X, own_model(), **QUICK).elbo


@pytest.mark.parametrize(
    ("model", "site"),
    [
        (own_model(centre=lambda x: x.mean(0)), "means"),
        (own_model(concentration=lambda x: 1 / len(x)), "weights"),
    ],
)
def test_a_prior_computed_from_streamed_rows_is_refused(model, site):
    with pytest.raises(ValueError, match=f"Site '{site}' is computed from x.*before the fit"):
        ppmix.fit(Again(X), model, **QUICK)


def test_draws_and_their_diagnosis_are_those_of_the_rows_in_memory():
    fit = ppmix.fit(Again(X), n_components=3)
    streamed, held = (fit.diagnose(x, draws=100) for x in (Again(X), X))
    assert streamed.khat == pytest.approx(held.khat)
    streamed, held = (fit.to_arviz(x, draws=5).log_likelihood["x"] for x in (Again(X), X))
    np.testing.assert_allclose(streamed, held)
