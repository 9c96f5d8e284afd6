"""The library and the command read the same rows from a file, and the command alters none."""

import csv
import json
import os
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import blobs

import ppmix
from ppmix._util.atomic import replacing
from ppmix.cli import main
from ppmix.data import files
from ppmix.data.table import as_table

N = 60
X = blobs(N)[0]
FRAME = pd.DataFrame(X, columns=["a", "b"])
SCORES = ["cluster", "component", "probability", "log_density"]


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(files, "PIECE_CELLS", 50)


@pytest.fixture
def fitted(capsys):
    """The command's fit of one component, as JSON, with what it said about the columns."""

    def fitted(path, *options):
        status = main(["fit", path, "-k", "1", "--json", *options])
        printed = capsys.readouterr()
        assert status == 0, printed.err
        return json.loads(printed.out) | {"said": printed.err}

    return fitted


@pytest.fixture
def refusal(capsys):
    def refusal(*words):
        assert main(words) == 1
        return capsys.readouterr().err

    return refusal


def assert_reads(source, names, x):
    table = as_table(source)
    assert list(table.names) == names
    np.testing.assert_array_equal(np.asarray(table.values), x)


def text_of(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


SHUFFLED = np.random.default_rng(1).permutation(N) ** 2
INDEXES = {
    "named": pd.Index(SHUFFLED, name="patient"),
    "fractions": pd.Index(SHUFFLED / 7, name="depth"),
    "unnamed": pd.Index(SHUFFLED // 500),
    "named range": pd.RangeIndex(N, name="visit"),
    "unnamed range": pd.RangeIndex(500, 500 + 2 * N, 2),
    "named like a column": pd.Index(SHUFFLED, name="a"),
    "dates": pd.date_range("2024-01-01", periods=N, tz="UTC", name="day"),
    "two levels": pd.MultiIndex.from_arrays([SHUFFLED % 3, SHUFFLED], names=["site", None]),
}


@pytest.mark.parametrize("kind", INDEXES)
def test_a_pandas_index_is_carried_and_not_fitted(fitted, kind):
    FRAME.set_axis(INDEXES[kind]).to_parquet("x.parquet")
    assert_reads("x.parquet", ["a", "b"], X)
    result = fitted("x.parquet", "-o", "out.parquet")
    assert result["columns"] == ["a", "b"] and "pandas index" in result["said"]
    written = pd.read_parquet("out.parquet")
    assert list(written) == ["a", "b", *SCORES]
    assert written.index.tolist() == INDEXES[kind].tolist()
    assert fitted("out.parquet")["columns"] == ["a", "b"]


def test_an_index_is_read_when_it_is_named(fitted):
    FRAME.set_axis(INDEXES["named"]).to_parquet("x.parquet")
    assert_reads(
        ppmix.Files("x.parquet", ["patient", "a"]), ["patient", "a"], np.c_[SHUFFLED, X[:, 0]]
    )
    assert fitted("x.parquet", "-c", "patient,a", "-o", "out.csv")["columns"] == ["patient", "a"]
    assert pd.read_csv("out.csv").patient.tolist() == SHUFFLED.tolist()


def test_an_index_does_not_stand_in_for_a_column_of_a_fit_without_names(refusal):
    ppmix.fit(X, n_components=1).save("f.ppmix")
    FRAME[["a"]].set_axis(INDEXES["fractions"]).to_parquet("x.parquet")
    assert "The fit has 2 columns" in refusal("predict", "f.ppmix", "x.parquet")


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
@pytest.mark.parametrize("names", [["t", "T"], ["file_row_number", "filename"], ["a.b", "a"]])
def test_columns_keep_their_names_and_rows(fitted, names, suffix):
    frame = pd.DataFrame(X + np.array([0, 300]), columns=names)
    for stem, order in {"x": names, "turned": names[::-1]}.items():
        getattr(frame[order], f"to_{suffix}")(f"{stem}.{suffix}", index=False)
    result = fitted(f"x.{suffix}", "--save", "f.ppmix")
    assert (result["columns"], result["n_rows"]) == (names, N)
    assert main(["predict", "f.ppmix", f"turned.{suffix}", "-o", f"out.{suffix}"]) == 0
    written = getattr(pd, f"read_{suffix}")(f"out.{suffix}")
    assert list(written) == [*names[::-1], *SCORES]
    np.testing.assert_allclose(written[names], frame)
    np.testing.assert_allclose(written.log_density, ppmix.load("f.ppmix").score_samples(frame))
    if suffix == "parquet":
        assert_reads(ppmix.Files("turned.parquet", names), names, frame)


def test_one_column_is_not_both_t_and_capital_t(refusal):
    ppmix.fit(FRAME.set_axis(["t", "T"], axis=1), n_components=1).save("f.ppmix")
    FRAME.set_axis(["t", "u"], axis=1).to_parquet("x.parquet")
    assert "no column 'T'" in refusal("predict", "f.ppmix", "x.parquet")


@pytest.mark.parametrize("folder", ["parts", "parts.parquet"])
def test_a_folder_is_read_with_its_subfolders(fitted, refusal, folder):
    parts = {
        "0.parquet": FRAME[:10],
        "year=2020/0.parquet": FRAME[10:30][["b", "a"]],
        "year=2021/_m=1/0.parquet": FRAME[30:],
        "_temporary/0.parquet": FRAME,
        ".trash/0.parquet": FRAME,
    }
    for name, part in parts.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        part.to_parquet(Path(folder, name))
    Path(folder, "z-latest").symlink_to("year=2021")
    assert_reads(folder, ["a", "b"], X)
    fitted(folder, "-o", "out.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet("out.parquet").drop(columns=SCORES), FRAME)
    assert "never overwritten" in refusal("fit", folder, "-o", f"{folder}/0.parquet")
    FRAME[["a"]].to_parquet(Path(folder, "1.parquet"))
    assert "1.parquet are ['a']" in refusal("fit", folder)


def test_stored_types_are_read_and_kept(fitted, refusal):
    table = pa.table(
        {
            "half": X[:, 0].astype(np.float16),
            "price": [Decimal(f"{value:.2f}") for value in X[:, 1]],
            "embedding": X.tolist(),
            "place": [{"x": 1}] * N,
            "site": pa.array(["north"] * N).dictionary_encode(),
            "lot_id": ["007", "12"] * (N // 2),
        }
    )
    pq.write_table(table, "x.parquet")
    result = fitted("x.parquet", "-o", "out.parquet")
    assert result["columns"] == ["half", "price"]
    assert "'embedding': it holds lists" in result["said"]
    assert pq.read_table("out.parquet").drop_columns(SCORES).equals(pq.read_table("x.parquet"))
    with pytest.raises(TypeError, match="'embedding' is not numeric"):
        ppmix.fit("x.parquet")
    assert "holds lists" in refusal("fit", "x.parquet", "-c", "embedding")
    fitted("x.parquet", "-o", "out.csv")
    assert json.loads(text_of("out.csv").embedding[0]) == X[0].tolist()


CODES = {
    "plot": ["11_8", "1_18"],
    "hexadecimal": ["0x1A", "0x20"],
    "postcode": ["01234", "98765"],
    "telephone": ["+4930123", "+4940123"],
    "well": ["12E3", "4E10"],
    "account": ["12345678901234567891", "12345678901234567892"],
    "version_id": ["1.1", "1.10"],
}


@pytest.mark.parametrize(("separator", "decimal"), [",.", ";,"])
def test_codes_are_not_rewritten(fitted, separator, decimal):
    codes = pd.DataFrame({name: pair * (N // 2) for name, pair in CODES.items()})
    FRAME.join(codes).assign(n=7).to_csv("x.csv", sep=separator, decimal=decimal, index=False)
    for output, read in {"out.csv": text_of, "out.parquet": pd.read_parquet}.items():
        result = fitted("x.csv", "--exclude", "account,n", "--decimal", decimal, "-o", output)
        assert "'plot': it is text" in result["said"]
        assert read(output)[list(CODES)].to_dict("list") == codes.to_dict("list")
        np.testing.assert_array_equal(read(output)[["a", "b"]].astype(float), X)
    assert text_of("out.csv").n[0] == "7" and pd.read_parquet("out.parquet").n[0] == 7


@pytest.mark.parametrize("names", [["-log10 p", "=b"], ["+a", "'@b"], ["0", "1"]])
def test_the_command_reads_its_own_output(fitted, names):
    frame = FRAME.set_axis(names, axis=1).astype(str)
    frame.iloc[3, 0] = "-"
    frame["note"] = ["-", "+ve", "@x", "'=quoted", "'plain", "a\r=b"] * (N // 6)
    frame.to_parquet("x.parquet")
    first = fitted("x.parquet", "--save", "f.ppmix", "-o", "once.csv")
    with open("once.csv", newline="") as file:
        cells = [cell for row in csv.reader(file) for cell in row]
    assert "'-" in cells and not {"-", "+ve", "@x", "=b"} & set(cells)
    again = fitted("once.csv")
    assert (again["columns"], again["means"]) == (names, first["means"])
    assert main(["predict", "f.ppmix", "once.csv", "-o", "twice.parquet"]) == 0
    twice = pd.read_parquet("twice.parquet")
    assert twice.note[:5].tolist() == frame.note[:5].tolist()
    assert twice.log_density.equals(twice.log_density_2)


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="needs /dev/fd")
@pytest.mark.parametrize("mode", ["ab", "wb"])
def test_a_file_behind_a_descriptor_is_continued_and_not_replaced(mode):
    with open("log", mode, buffering=0) as log:
        log.write(b"before ")
        Path("stdout").symlink_to(f"/dev/fd/{log.fileno()}")
        with replacing("stdout") as draft:
            draft.write_text("table ")
        log.write(b"after")
    assert Path("log").read_text() == "before table after"
