import datetime
import enum
import json
import pickle
import zipfile
from contextlib import contextmanager
from decimal import Decimal
from functools import cache, partial
from pathlib import Path

import jax
import numpy as np
import numpyro
import pandas as pd
import pytest
from numpyro import handlers
from numpyro.infer.util import log_density
from saved_fits import KINDS, LABELS, WEIGHTS, FixedWeights, X, Z, conjugate, general
from support import blobs

import ppmix
from ppmix._storage.records import RECORDS
from ppmix._util.isolation import scoped
from ppmix.data.table import as_table
from ppmix.guides.factor import FACTORS

FORMAT_1 = Path(__file__).with_name("format_1")


@contextmanager
def registered(kind="own-factor"):
    before = FACTORS.copy()
    if kind == "own-factor":
        ppmix.guides.register(FixedWeights)
    try:
        yield
    finally:
        FACTORS[:] = before


@cache
def fitted(kind):
    with registered(kind):
        return ppmix.fit(**KINDS[kind], n_components=3)


def left_out(kind):
    """What a file does not hold, as arguments of `load`."""
    return {k: v for k, v in KINDS[kind].items() if k in ("model", "labels", "sample_weight")}


def log_joint(fit, x=X):
    """Of `fit.model`, at the guide's central values."""
    with scoped():
        return float(
            jax.jit(lambda at: log_density(fit.model, (x,), {}, at)[0])(
                fit.declaration.guide.values()
            )
        )


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.ppmix"


@pytest.mark.parametrize("kind", KINDS)
def test_a_loaded_or_unpickled_fit_is_the_same_and_immutable(kind, path):
    fit, x = fitted(kind), KINDS[kind]["x"]
    fit.save(path)
    for copy in (ppmix.load(path), pickle.loads(pickle.dumps(fit, protocol=4))):
        for method in ("predict", "predict_proba", "score_samples", "outlier_score", "impute"):
            np.testing.assert_array_equal(getattr(copy, method)(x), getattr(fit, method)(x))
        np.testing.assert_array_equal(copy.sample(5, seed=1), fit.sample(5, seed=1))
        assert copy.summary() == fit.summary()
        for name in ("elbo", "elbo_error", "path", "classes", "columns", "routes", "model_name"):
            assert getattr(copy, name) == getattr(fit, name)
        one, other = ppmix.compare({0: fit, 1: copy}, held_out=x).entries
        assert one[1:] == other[1:]
        with pytest.raises(ValueError, match="read-only"):
            copy.means[0] = 0
        with pytest.raises(AttributeError):
            copy.elbo = 0

    first = path.read_bytes()
    pickle.loads(pickle.dumps(ppmix.load(path))).save(path)
    assert path.read_bytes() == first


@pytest.mark.parametrize("kind", ["labels", "own-conjugate", "own-general", "own-factor"])
def test_what_is_handed_back_restores_the_model(kind, path):
    fitted(kind).save(path)
    with pytest.raises(ValueError, match=r"ppmix\.load\(path, "):
        handlers.seed(ppmix.load(path).model, 0)(X)
    with registered(kind):
        loaded = ppmix.load(path, **left_out(kind))
    assert log_joint(loaded) == pytest.approx(log_joint(fitted(kind)), abs=1e-8)
    assert [*map(type, loaded.declaration.guide.factors)] == [
        *map(type, fitted(kind).declaration.guide.factors)
    ]


def test_a_loaded_fit_gives_the_same_draws(path):
    fitted("labels").save(path)
    loaded = ppmix.load(path, labels=LABELS, sample_weight=WEIGHTS)
    now, then = (fit.to_arviz(X, 20).posterior["means"] for fit in (loaded, fitted("labels")))
    np.testing.assert_array_equal(now, then)


def test_a_built_in_prior_that_has_changed_is_not_used(path, monkeypatch):
    fitted("default").save(path)

    def other_weights(self, size):
        return numpyro.sample("weights", numpyro.distributions.Dirichlet(np.full(size, 7.0)))

    monkeypatch.setattr(ppmix.models.DNW, "_sample_weights", other_weights)
    loaded = ppmix.load(path)
    np.testing.assert_array_equal(loaded.predict_proba(X), fitted("default").predict_proba(X))
    with pytest.raises(ValueError, match="has changed since"):
        handlers.seed(loaded.model, 0)(X)


def test_a_factor_that_is_not_registered_cannot_draw(path):
    fitted("own-factor").save(path)
    with pytest.raises(ValueError, match="needs the factor FixedWeights"):
        handlers.seed(ppmix.load(path, **left_out("own-factor")).guide, 0)(X)


@pytest.mark.parametrize(
    ("kind", "given", "cause"),
    [
        ("own-conjugate", {"model": partial(conjugate, concentration=1.01)}, "differs in the site"),
        ("own-conjugate", {"model": general}, "has the site 'a'"),
        ("own-conjugate", {"model": conjugate, "x": X + 0.1}, "x is not what was fitted"),
        ("own-conjugate", {"model": ppmix.models.dnw()}, "not the model that was"),
        ("own-general", {"model": partial(general, rate=1.1)}, "differs in the site 'a'"),
        ("default", {"model": ppmix.models.student_t()}, "holds its own model"),
        ("default", {"labels": Z}, "labels are not"),
        ("default", {"sample_weight": WEIGHTS}, "sample_weight is not"),
        ("labels", {"labels": LABELS[::-1]}, "labels are not"),
        ("labels", {"sample_weight": WEIGHTS[::-1]}, "sample_weight is not"),
    ],
)
def test_anything_but_what_was_fitted_is_refused(kind, given, cause, path):
    fitted(kind).save(path)
    with pytest.raises(ValueError, match=cause):
        ppmix.load(path, **given)


def test_a_prior_that_takes_more_than_moments_needs_the_rows(path):
    model = partial(conjugate, centre=np.median)
    ppmix.fit(X, model, n_components=3).save(path)
    with pytest.raises(ValueError, match="pass them too"):
        ppmix.load(path, model)
    np.testing.assert_array_equal(ppmix.load(path, model, x=X).declaration.x, X)


def test_a_file_holds_no_row_weight_or_label(path, rng):
    x, z = blobs(6000)
    weight = rng.uniform(1, 2, 6000)
    ppmix.fit(x, conjugate, labels=z, sample_weight=weight).save(path)
    with np.load(path) as entries:
        arrays = [entries[name] for name in entries if name != "fit.json"]
    numbers = np.concatenate([array.ravel() for array in arrays if array.dtype == float])
    assert max(array.size for array in arrays) <= 6000 / 8
    extremes = {*x.min(0), *x.max(0)}
    assert set(numbers) & {*x.ravel(), *weight} == extremes


@pytest.mark.parametrize(
    "names",
    [
        ["1", 1, (1, ("a", None))],
        [False, 2**70, np.inf],
        [b"a", Decimal("1.10"), datetime.timedelta(days=1, microseconds=1)],
        [datetime.time(1, 2), datetime.datetime(2020, 1, 2, 3), datetime.date(2020, 1, 2)],
        list(pd.date_range("2020-01-01", periods=3, tz="Europe/Paris")),
    ],
    ids=range(5),
)
def test_ordinary_names_survive(names, path):
    fit = ppmix.fit(dict(zip(names, X.T)), labels=[names[j] for j in Z])
    fit.save(path)
    loaded = ppmix.load(path)
    assert (loaded.classes, loaded.columns) == (fit.classes, fit.columns)
    assert all(map(isinstance, fit.classes, map(type, loaded.classes)))


def test_a_refused_save_leaves_the_old_file(path):
    path.write_text("old")
    colours = list(enum.Enum("Colour", "red green blue"))
    with pytest.raises(TypeError, match=r"cannot hold <Colour\."):
        ppmix.fit(X, labels=[colours[j] for j in Z]).save(path)
    assert [file.read_text() for file in path.parent.iterdir()] == ["old"]


def test_files_that_are_cut_foreign_or_newer(path):
    fitted("default").save(path)
    whole = path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}

    def with_text(old, new):
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in entries.items():
                archive.writestr(name, content.replace(old, new))
        return path.read_bytes()

    means = fitted("default").means.tobytes()
    for content in (
        b"",
        whole[: len(whole) // 2],
        whole.replace(means, means[::-1]),
        pickle.dumps(fitted("default")),
        with_text(b'"dnw model"', b'"collections.Counter"'),
        with_text(b'"n_rows"', b'"rows"'),
        with_text(b"'<f8'", b"'|O' "),
    ):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="not a saved fit"):
            ppmix.load(path)
    with_text(b'"format": 4', b'"format": 5')
    with pytest.raises(ValueError, match=r"format 5.*Upgrade"):
        ppmix.load(path)


def test_every_built_in_factor_is_a_record():
    assert {kind for kind in FACTORS if kind.__module__.startswith("ppmix.")} <= {*RECORDS.values()}


@pytest.mark.parametrize("kind", KINDS)
def test_format_1_still_opens(kind):
    expected = json.loads((FORMAT_1 / "expected.json").read_text())[kind]
    own = {k: v for k, v in left_out(kind).items() if kind.startswith(("own", "labels"))}
    with registered(kind):
        fit = ppmix.load(FORMAT_1 / f"{kind}.ppmix", **own)
    rows = np.array(expected["rows"])
    np.testing.assert_allclose(fit.score_samples(rows), expected["score_samples"], rtol=1e-10)
    assert [str(name) for name in fit.predict(rows)] == expected["predict"]
    assert fit.declaration.guide.penalty() == pytest.approx(expected["penalty"], rel=1e-9)
    # A built-in prior that changed would leave users' saved fits without their model.
    fitted_rows = as_table(KINDS[kind]["x"]).values
    assert log_joint(fit, fitted_rows) == pytest.approx(expected["log_joint"], rel=1e-9)
    assert fit.n_components == 3 and fit.stop_reason in fit.summary()


def test_the_saved_files_hold_every_record():
    text = ""
    for file in FORMAT_1.parent.glob("format_*/*.ppmix"):
        with zipfile.ZipFile(file) as archive:
            text += archive.read("fit.json").decode()
    assert [name for name in RECORDS if f'{{"{name}": {{' not in text] == []
