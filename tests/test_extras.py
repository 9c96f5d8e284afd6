"""Covariates, errors and groups on their way from the user to the pass."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

from ppmix._sweep import programs, slabs
from ppmix._sweep.data_pass import DataPass
from ppmix.data.census import difference, fingerprint
from ppmix.data.extras import Extras
from ppmix.data.rows import Rows
from ppmix.data.table import as_table
from ppmix.families import Expectations, PlainFamily

FRAME = pd.DataFrame({"a": [1.0, 2.0, np.nan], "b": [4.0, 5.0, 6.0]})


def fitted(x=FRAME, **given):
    return Extras.fitted(x, as_table(x), given)


@dataclass(frozen=True)
class Echo(PlainFamily):
    """Its log density and its sums are made of each row's extras."""

    n_columns: int
    recognise = log_predictive = draw = moments = n_parameters = None

    def log_density(self, xp, terms, chunk):
        return terms["one"][:, None] * (chunk.extras["covariates"][:, 1] + chunk.extras["groups"])

    def accumulate(self, xp, terms, chunk, weight):
        return {"product": weight @ (chunk.extras["covariates"] * chunk.x[:, :1])}


@pytest.mark.parametrize("compiled", [False, True])
def test_extras_stay_with_their_rows_through_the_pass(compiled):
    rng = np.random.default_rng(0)
    x, covariates = rng.standard_normal((2, 3001, 2))
    x[::7, 1] = np.nan
    groups = rng.integers(5, size=3001)
    rows = Rows(x, extras={"covariates": covariates, "groups": groups})
    layout = programs.compiled_layout()._replace(eager_rows=0) if compiled else slabs.EAGER
    data = DataPass(rows, Echo(2), layout)
    at = Expectations(np.ones(1), np.zeros(1), {"one": np.ones(1)})
    density = covariates[:, 1] + groups
    assert np.allclose(data(at).sums["product"], x[:, 0] @ covariates)
    worst, misfit = data.least_likely(at, 5)
    order = np.argsort(density)[:5]
    assert np.allclose(misfit, -density[order])
    assert np.array_equal(worst.extras["covariates"], covariates[order])


def test_rows_that_differ_only_in_an_extra_are_distinct():
    x = np.zeros((4, 1))
    rows = Rows(x, extras={"groups": np.array([1, 0, 1, 1])})
    merged = rows.merged()
    assert merged.extras["groups"].tolist() == [0, 1] and merged.weight.tolist() == [1, 3]
    assert difference(fingerprint(rows), fingerprint(merged)) is None
    assert difference(fingerprint(rows), fingerprint(Rows(x, extras={"groups": np.ones(4, int)})))


def test_new_rows_are_matched_by_name():
    record, _ = fitted(covariates=pd.DataFrame({"t": [1, 2, 3], "u": 0.5}), groups=list("bab"))
    covariates = pd.DataFrame({"u": 7.0, "t": [3, 2, 1]})
    new = record.read(FRAME, as_table(FRAME), {"covariates": covariates, "groups": list("bca")})
    assert new["covariates"][0].tolist() == [3, 7]
    assert new["groups"].tolist() == [1, -1, 0]


def test_text_covariates_become_indicators():
    x = np.arange(6.0)
    given = pd.DataFrame({"site": list("cabcab"), "age": x})
    record, arrays = fitted(x, covariates=given)
    assert record.covariate_names == ("site=b", "site=c", "age")
    assert arrays["covariates"][:3].tolist() == [[0, 1, 0], [0, 0, 1], [1, 0, 2]]
    new = record.read(x[:1], as_table(x[:1]), {"covariates": {"age": [9], "site": ["c"]}})
    assert new["covariates"].tolist() == [[0, 1, 9]]
    with pytest.raises(ValueError, match="not seen, in row 0, column 'site'"):
        record.read(x[:1], as_table(x[:1]), {"covariates": {"age": [9], "site": ["d"]}})


def test_text_needs_no_errors():
    x = pd.DataFrame({"site": list("abab"), "size": np.arange(4.0)})
    for errors in (np.ones(4), np.tile([np.nan, 1], (4, 1)), pd.Series(np.ones(4), name="e")):
        assert fitted(x, errors=errors)[1]["errors"].tolist() == [[0, 1]] * 4


def test_an_error_for_text_is_refused_unless_it_is_one_number_for_all():
    x = pd.DataFrame({"site": list("abab"), "size": np.arange(4.0)})
    for errors in ({"site": [0, 2, 0, 0]}, np.ones((4, 2)), np.tile(np.eye(2), (4, 1, 1))):
        with pytest.raises(ValueError, match=r"in row \d, column 'site', but text"):
            fitted(x, errors=errors)
    assert fitted(x, errors=0.5)[1]["errors"].tolist() == [[0, 0.5]] * 4


def test_groups_may_be_a_frame_of_one_column():
    record, arrays = fitted(groups=pd.DataFrame({"site": list("bab")}, FRAME.index))
    assert (record.groups, record.group_name) == (("a", "b"), "site")
    assert arrays["groups"].tolist() == [1, 0, 1]


def test_errors_follow_their_columns():
    sds = np.array([[1.0, 2.0], [3.0, 4.0], [np.nan, 6.0]])
    record, arrays = fitted(errors=sds)
    assert arrays["errors"].tolist() == [[1, 2], [3, 4], [0, 6]] and np.isnan(sds[2, 0])
    swapped = FRAME[["b", "a"]]
    new = record.read(swapped, as_table(swapped, ("a", "b")), {"errors": sds[:, ::-1]})
    assert np.array_equal(new["errors"], arrays["errors"])
    assert fitted(errors=pd.DataFrame({"b": [1, 1, 1]}))[1]["errors"].tolist() == [[0, 1]] * 3


@pytest.mark.parametrize(
    "given, message",
    [
        ({"errors": [[1, 1], [1, -1], [1, 1]]}, "negative in row 1, column 'b'"),
        ({"errors": [[1, 1], [None, 1], [1, 1]]}, "missing beside .* row 1, column 'a'"),
        ({"errors": np.tile([[1, 2], [2, 1]], (3, 1, 1))}, "semi-definite covariance in row 0"),
        ({"errors": [1, 1, 1]}, "x has 2 columns"),
        ({"errors": {"aa": [1, 1, 1]}}, "a column 'aa', which x lacks"),
        ({"errors": {"a": -1}}, "negative in row 0, column 'a'"),
        ({"errors": np.ones((2, 2))}, "2 rows, but x has 3"),
        ({"covariates": {"age": [1, np.nan, 3]}}, "missing in row 1, column 'age'"),
        ({"covariates": [1, 2]}, "2 rows, but x has 3"),
        ({"groups": pd.Series(["a", "b", None], name="site")}, "missing in row 2, column 'site'"),
        ({"groups": pd.Series([1, 2, 3], index=[2, 1, 0])}, "index of groups differs"),
    ],
)
def test_bad_extras_are_named(given, message):
    with pytest.raises(ValueError, match=message):
        fitted(**given)


def test_a_prediction_needs_the_fitted_covariates_and_no_others():
    record, _ = fitted(covariates={"age": [1, 2, 3]})
    with pytest.raises(ValueError, match=r"\['age'\].*covariates="):
        record.read(FRAME, as_table(FRAME), {})
    with pytest.raises(ValueError, match="without groups="):
        record.read(FRAME, as_table(FRAME), {"covariates": [1, 2, 3], "groups": [1, 2, 3]})
