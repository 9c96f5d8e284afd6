"""Text and category columns go in as codes, and come out as they were."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ppmix
from ppmix.data.columns import Columns
from ppmix.data.completing import completed
from ppmix.data.table import as_table

NAN = np.nan
CELLS = {"colour": ["red", None, "blue", "red"], "size": [1.5, 2.0, None, 4.0]}
CODES = [[1, 1.5], [NAN, 2], [0, NAN], [1, 4]]
ROWS = [list(row) for row in zip(*CELLS.values())]
FORMS = {
    "pandas": lambda: pd.DataFrame(CELLS),
    "pandas object": lambda: pd.DataFrame(CELLS).astype({"colour": object}),
    "pandas string": lambda: pd.DataFrame(CELLS).astype({"colour": "string"}),
    "pandas arrow": lambda: pa.table(CELLS).to_pandas(types_mapper=pd.ArrowDtype),
    "pandas category": lambda: pd.DataFrame(CELLS).astype(
        {"colour": pd.CategoricalDtype(["red", "unused", "blue"], ordered=True)}
    ),
    "polars": lambda: pl.DataFrame(CELLS),
    "polars category": lambda: pl.DataFrame(CELLS).cast({"colour": pl.Categorical}),
    "polars enum": lambda: pl.DataFrame(CELLS).cast({"colour": pl.Enum(["red", "x", "blue"])}),
    "arrow": lambda: pa.table(CELLS),
    "arrow batch": lambda: pa.record_batch(CELLS),
    "arrow dictionary": lambda: pa.table(
        CELLS | {"colour": pa.array(CELLS["colour"]).dictionary_encode()}
    ),
    "dict": lambda: dict(CELLS),
    "objects": lambda: np.array(ROWS, object),
    "list": lambda: ROWS,
}
forms = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


def columns_of(x):
    table = as_table(x)
    return Columns.all(table.names, table.values.shape[1]).coded_as(table)


@forms
def test_text_becomes_the_numbers_of_its_sorted_levels(form):
    table = as_table(form())
    assert table.levels == {0: ("blue", "red")}
    np.testing.assert_array_equal(table.values, CODES)
    np.testing.assert_array_equal(columns_of(pd.DataFrame(CELLS)).read(form()).values, CODES)


@forms
def test_gaps_are_filled_in_the_users_own_types_and_an_unseen_level_stays(form):
    x = form()
    columns = columns_of(pd.DataFrame({"colour": ["blue", "green"], "size": [0.0, 1.0]}))
    assert np.isnan(columns.read(x).values[0, 0])
    filled = completed(x, columns, np.array([[0, 1.5], [1, 2], [0, 3], [1, 4]]))
    if not isinstance(x, list):
        assert type(filled) is type(x)
    if hasattr(x, "schema"):
        assert type(filled["colour"]) is type(x["colour"])
    if isinstance(x, pd.DataFrame):
        assert filled.colour.dtype.name == x.colour.dtype.name
    rows = filled if isinstance(filled, np.ndarray) else pa.table(filled).to_pandas().to_numpy()
    assert rows.tolist() == [["red", 1.5], ["green", 2], ["blue", 3], ["red", 4]]


@pytest.mark.parametrize(
    "column",
    [
        pd.Series(pd.Categorical([5, None, 1])),
        pd.Categorical([5, None, 1]),
        pa.array([5, None, 1]).dictionary_encode(),
    ],
    ids=range(3),
)
def test_a_category_of_numbers_has_levels(column):
    for x in (column, {"a": column}):
        table = as_table(x)
        assert table.levels == {0: (1, 5)}
        np.testing.assert_array_equal(table.values, [[1], [NAN], [0]])
    np.testing.assert_array_equal(
        columns_of(column).read([1.0, 5.0, 2.0]).values, [[0], [1], [NAN]]
    )


def test_intervals_are_levels_that_a_file_can_hold():
    bins = pd.cut(pd.Series([1, 7, None]), [0, 5, 10])
    columns = columns_of(bins)
    assert columns.levels == {0: ("(0, 5]", "(5, 10]")}
    filled = completed(bins, columns, np.array([[0.0], [1], [1]]))
    assert filled.dtype == bins.dtype and filled[2] == bins[1]


def test_blank_text_is_a_gap():
    np.testing.assert_array_equal(as_table(["b", "", " ", "a"]).values[:, 0], [1, NAN, NAN, 0])


def test_later_batches_bring_new_levels(tmp_path):
    batches = [
        pd.DataFrame({"colour": [NAN], "size": [2.0]}),
        pd.DataFrame({"size": [1.5, 4.0], "colour": ["red", "red"]}),
        pd.DataFrame({"colour": ["blue"], "size": [NAN]}),
    ]
    for number, batch in enumerate(batches):
        pq.write_table(pa.table(batch), tmp_path / f"{number}.parquet")
    for source in (batches, lambda: iter(batches), tmp_path):
        table = as_table(source)
        assert table.levels == {0: ("blue", "red")}
        np.testing.assert_array_equal(table.values, np.array(CODES)[[1, 0, 3, 2]])
    columns = columns_of(pd.DataFrame({"colour": ["blue", "green"], "size": [0.0, 1.0]}))
    filled = completed(tmp_path, columns, np.array([[1, 2], [0, 1.5], [0, 4], [0, 3]]))
    assert filled[:, 0].tolist() == ["green", "red", "red", "blue"]


@pytest.mark.parametrize("pattern", ["patient {}", "{}", "{:05}"])
def test_identifiers_are_left_out(pattern):
    size = np.random.default_rng(0).normal(size=40)
    frame = pd.DataFrame({"id": [pattern.format(n % 38) for n in range(40)], "size": size})
    for x, name in ((frame, "id"), (frame.to_numpy(), 0), ([frame[:9], frame[9:]], "id")):
        fit = ppmix.fit(x, n_components=1)
        assert fit.means.shape == (1, 1) and f"Left out column {name!r}" in fit.notes[0]
        for new in (x, frame.to_numpy(), size):
            np.testing.assert_allclose(fit.score_samples(new), fit.score_samples(size[:, None]))
    gap = frame.assign(size=np.r_[NAN, size[1:]])
    assert fit.impute(gap).id.equals(frame.id)
    assert fit.impute(gap.to_numpy())[0].tolist() == [frame.id[0], pytest.approx(fit.means.item())]
    with pytest.raises(ValueError, match=r"nothing to fit.*'id'"):
        ppmix.fit(frame[["id"]])


@pytest.mark.parametrize(
    ("cells", "culprit"),
    [
        ([f"{n / 7:.2f}" for n in range(300)] + ["n/a"], "row 300 holds text, 'n/a'"),
        (["?"] + [str(20 + n % 50) for n in range(300)], r"row 0 holds text, '\?'"),
        (["3"] + [f"{n % 40},5" for n in range(300)], "row 1 holds text, '0,5'"),
        ([str(n) for n in range(300)] + ["-"], "row 300 holds text, '-'"),
        ([f"{n % 60}.5 mm" for n in range(300)], "row 0 holds text, '0.5 mm'"),
        (["1.5", "2.25", "?", "0.5"], "row 2"),
        ([1.5, 2.5, "n/a"], "row 2 holds text, 'n/a'"),
    ],
)
def test_numbers_that_were_read_as_text_are_refused(cells, culprit):
    frame = pd.DataFrame({"dose": cells})
    with pytest.raises(ValueError, match=f"column 'dose' is not numeric: {culprit}"):
        as_table(frame)


def test_a_few_numerals_and_padded_codes_are_levels():
    assert as_table(["1", "2", "3", "4+"] * 5).levels == {0: ("1", "2", "3", "4+")}
    assert as_table([f"{n % 30:03}" for n in range(300)]).levels[0][7] == "007"


def test_numbers_in_place_of_text_are_refused():
    with pytest.raises(ValueError, match=r"'colour' holds 1 in row 0, but its levels are text"):
        columns_of(CELLS).read({"colour": [1], "size": [2.0]})
    with pytest.raises(ValueError, match="column 'size' is not numeric"):
        columns_of(CELLS).read({"colour": ["red"], "size": ["big"]})


def test_a_constant_column_is_set_aside_in_more_rows_than_the_sample_has():
    x = np.random.default_rng(0).normal(size=(5000, 2))
    fit = ppmix.fit({"a": x[:, 0], "site": ["Oslo"] * 5000, "b": x[:, 1]})
    assert fit.n_components == 1 and "'site': it is constant" in fit.notes[0]
    assert fit.sample(2)[:, 1].tolist() == ["Oslo", "Oslo"]


@pytest.mark.parametrize("form", [pd.DataFrame, pl.DataFrame, pa.table], ids=range(3))
def test_flags_and_counts_keep_their_types_when_filled(form):
    cells = {"flag": [True, True, None, False, True], "n": [4, None, 5, 4, 3]}
    fit = ppmix.fit(cells, ppmix.models.dnw(kinds={"n": "count"}), n_components=1)
    x = form(cells).astype({"n": "Int64"}) if form is pd.DataFrame else form(cells)
    filled = pa.table(fit.impute(x))
    assert filled.schema.types == [pa.bool_(), pa.int64()]
    assert filled["flag"][2].as_py() is True and filled["n"][1].as_py() in (3, 4)


def test_a_fit_speaks_in_levels_whatever_the_order_of_the_rows(tmp_path):
    x = ppmix.datasets.penguins()[["species", "bill_length_mm", "sex"]]
    fit = ppmix.fit(x, n_components=3)
    assert ppmix.fit(x[::-1], n_components=3).elbo == pytest.approx(fit.elbo, abs=1e-6)
    fit.save(tmp_path / "fit")
    fit = ppmix.load(tmp_path / "fit")
    assert set(fit.sample(200, seed=0)[:, 0]) == set(x.species)
    lengths = fit.condition({"species": "Adelie"}).sample(500, seed=0)[:, 0]
    assert lengths.mean() == pytest.approx(x.bill_length_mm[x.species == "Adelie"].mean(), abs=1)
    with pytest.raises(ValueError, match="one of its levels"):
        fit.condition({"species": "Emperor"})
    new, unknown = x.assign(species="Emperor"), x.assign(species=None)
    np.testing.assert_array_equal(fit.score_samples(new), fit.score_samples(unknown))
    assert set(fit.impute(new).species) == {"Emperor"}
