import csv
import io
import json
import os
import signal
import subprocess
import sys

import duckdb
import numpy as np
import pandas as pd
import pytest
from support import blobs

import ppmix
from ppmix.cli import main

FAITHFUL = str(ppmix.datasets.path("faithful"))


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def command(capsys):
    def command(*words, status=0):
        assert main(words) == status
        return capsys.readouterr()

    return command


def write(path, rows):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_json_is_the_librarys_fit_and_nothing_else(command):
    printed = command("fit", FAITHFUL, "--json", "-k", "2", "--model", "student-t")
    result = json.loads(printed.out)
    fit = ppmix.fit(ppmix.datasets.faithful(), ppmix.models.student_t(), n_components=2)
    np.testing.assert_allclose(result["means"], fit.means, rtol=1e-6)
    np.testing.assert_allclose(result["df"], fit.df, rtol=1e-4)
    assert "faithful" not in printed.out
    assert "Columns used: eruptions, waiting" in printed.err


def test_fit_save_plot_and_predict(command, tmp_path):
    outputs = ["--save", "f.ppmix", "--plot", "f.png", "-o", "f.csv"]
    assert "2 Gaussian components" in command("fit", FAITHFUL, "-k", "2", *outputs).out
    assert (tmp_path / "f.png").read_bytes().startswith(b"\x89PNG")
    assert command("predict", "f.ppmix", FAITHFUL).out == (tmp_path / "f.csv").read_text()

    write("new.csv", [["Waiting", "note", "eruptions"], [50, "a", 2.0], [], [85, "b", ""]])
    scored = rows_of(command("predict", "f.ppmix", "new.csv").out)
    expected = ppmix.load("f.ppmix").score_samples([[2.0, 50], [np.nan, 85]])
    assert [(row["note"], row["cluster"]) for row in scored] == [("a", "0"), ("b", "1")]
    assert [float(row["log_density"]) for row in scored] == expected.tolist()
    assert sorted(os.listdir()) == ["f.csv", "f.png", "f.ppmix", "new.csv"]


def test_labels_weights_and_the_columns_left_out(command):
    x, z = blobs(90)
    labels = [["a", "b", "None"][j] if i % 2 else None for i, j in enumerate(z)]
    weights = 1 + np.arange(90) % 3
    table = zip(range(90), ["text"] * 90, *x.T, labels, weights)
    write("t.csv", [["id", "note", "u", "v", "kind", "n"], *table])
    printed = command(
        "fit", "t.csv", "--label", "kind", "--weight", "n", "--json", "-o", "o.parquet"
    )
    fit = ppmix.fit(x, labels=labels, sample_weight=weights)
    assert json.loads(printed.out)["elbo"] == pytest.approx(fit.elbo, abs=1e-2)
    for reason in ("'id': it looks like a row", "'note': it is text", "'kind': the labels"):
        assert reason in printed.err
    written = duckdb.read_parquet("o.parquet").fetchnumpy()
    assert written["cluster"].tolist() == fit.predict(x).tolist()
    np.testing.assert_array_equal(written["u"], x[:, 0])


@pytest.mark.parametrize("spell", ["{}".format, "{}.0".format], ids=["whole", "with a point"])
def test_minus_one_beside_zero_needs_the_option(command, spell):
    x, z = blobs(90)
    known = np.arange(90) % 2 == 0
    write("t.csv", [["u", "v", "y"], *zip(*x.T, map(spell, np.where(known, z, -1)))])
    assert "--unlabelled -1" in command("fit", "t.csv", "--label", "y", status=1).err
    printed = command("fit", "t.csv", "--label", "y", "--unlabelled", "-1", "--json")
    expected = ppmix.fit(x, labels=np.where(known, z, np.nan))
    assert json.loads(printed.out)["classes"] == [0, 1, 2]
    np.testing.assert_allclose(json.loads(printed.out)["means"], expected.means, atol=1e-3)


def test_minus_one_among_names_needs_the_option(command):
    x, z = blobs(90)
    write("t.csv", [["u", "v", "y"], *zip(*x.T, np.array(["cat", "dog", "-1"])[z])])
    assert "--unlabelled -1" in command("fit", "t.csv", "--label", "y", status=1).err


def test_minus_one_may_be_a_class(command):
    x, z = blobs(90)
    write("t.csv", [["u", "v", "y"], *zip(*x.T, z - 1)])
    printed = command("fit", "t.csv", "--label", "y", "--unlabelled", "NA", "--json")
    assert json.loads(printed.out)["classes"] == [-1, 0, 1]


def test_weighting_reaches_the_fit(command):
    x, weights = blobs(90)[0], 1 + np.arange(90) % 7
    write("t.csv", [["u", "v", "w"], *zip(*x.T, weights)])
    printed = command("fit", "t.csv", "--weight", "w", "--weighting", "sampling", "--json")
    expected = ppmix.fit(x, sample_weight=weights, weighting="sampling")
    assert json.loads(printed.out)["elbo"] == pytest.approx(expected.elbo, abs=1e-2)


def test_weighting_counts_repeated_rows_without_a_column_of_weights(command, tmp_path):
    x = np.repeat(blobs(60)[0], 3, axis=0)
    np.save(tmp_path / "t.npy", x)
    printed = command("fit", "t.npy", "--weighting", "counts", "-k", "3", "--json")
    elbo = json.loads(printed.out)["elbo"]
    assert elbo == pytest.approx(ppmix.fit(x, n_components=3, weighting="counts").elbo)
    assert elbo < 2 * ppmix.fit(x, n_components=3).elbo


def test_predict_from_a_fit_whose_columns_are_numbered(command):
    frame = pd.DataFrame(blobs()[0])
    fit = ppmix.fit(frame, n_components=3)
    fit.save("f.ppmix")
    frame[[1, 0]].to_csv("swapped.csv", index=False)
    frame[[1, 0]].rename(columns=str).to_parquet("swapped.parquet")
    frame.to_csv("bare.csv", index=False, header=False)
    np.save("bare.npy", frame)
    for words in (["swapped.csv", "--header"], ["swapped.parquet"], ["bare.csv"], ["bare.npy"]):
        command("predict", "f.ppmix", *words, "-o", "out.csv")
        np.testing.assert_allclose(pd.read_csv("out.csv").log_density, fit.score_samples(frame))


def test_an_earlier_runs_scores_are_not_fitted(command):
    command("fit", FAITHFUL, "-k", "2", "-o", "once.csv")
    command("fit", "once.csv", "-k", "2", "-o", "twice.csv")
    assert "Columns used: eruptions, waiting\n" in command("fit", "twice.csv", "-k", "2").out
    write("t.csv", [["cluster", "probability"], *blobs(30)[0]])
    assert "Columns used: cluster, probability\n" in command("fit", "t.csv", "-k", "2").out


@pytest.mark.filterwarnings("default:.*classes")
def test_a_measurement_given_as_labels_draws_a_warning(command):
    write("t.csv", [["a", "b"], *blobs(30)[0]])
    printed = command("fit", "t.csv", "--label", "b", "-k", "2", status=1)
    assert "warning: The label column 'b' has 30 classes in 30" in printed.err


def test_usage_puts_the_file_before_options_that_would_take_it_for_a_name(capsys):
    with pytest.raises(SystemExit):
        main(["fit", "--columns", "waiting", FAITHFUL])
    assert capsys.readouterr().err.startswith("usage: ppmix fit FILE [options]\n")


def test_predict_says_how_to_use_renamed_columns(command):
    command("fit", FAITHFUL, "-k", "2", "--save", "f.ppmix")
    write("new.csv", [["wait", "length"], [50, 2.0]])
    assert "--columns" in command("predict", "f.ppmix", "new.csv", status=1).err
    (row,) = rows_of(command("predict", "f.ppmix", "new.csv", "--columns", "length,wait").out)
    assert float(row["log_density"]) == ppmix.load("f.ppmix").score_samples([[2.0, 50]])[0]


def test_a_written_table_holds_no_formula_and_loses_no_column(command, tmp_path):
    x, z = blobs(30)
    table = zip(-abs(x[:, 0]), ["@SUM(A1)"] * 30, ["007"] * 30, np.array(["=1+1", "+a", "-b"])[z])
    write("t.csv", [['=cmd"', "cluster", "id", "kind"], *table])
    command("fit", "t.csv", "--label", "kind", "-o", "o.csv")
    rows = rows_of((tmp_path / "o.csv").read_text())
    assert [float(row["'=cmd\""]) for row in rows] == (-abs(x[:, 0])).tolist()
    assert (rows[0]["cluster"], rows[0]["id"]) == ("'@SUM(A1)", "007")
    assert {row["cluster_2"] for row in rows} == {"'=1+1", "'+a", "'-b"}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["fit", "absent.csv", "-o", "old.csv"], "absent.csv: No such file"),
        (["fit", "t.csv", "-o", "t.csv"], "never overwritten"),
        (["fit", "t.csv", "--save", "link.csv"], "never overwritten"),
        (["fit", "t.csv", "--save", "old.csv", "-o", "old.csv"], "two outputs"),
        (["fit", "t.csv", "-o", "old.csv", "--save", "absent/f"], "absent: No such file"),
        (["fit", "t.csv", "-o", "old.csv", "--plot", "p.doc"], ".png"),
        (["fit", "t.csv", "-o", "old.csv", "-k", "99"], "distinct rows"),
        (["fit", "t.csv", "--columns", "c"], "no column 'c'"),
        (["fit", "t.csv", "--columns", "a,a"], "--columns names 'a' twice"),
        (["fit", "t.csv", "--skip", "99"], "no rows below line 99"),
        (["fit", "t.csv", "--separator", "tab"], r"\t for a tab"),
        (["fit", "t.csv", "--weight", "b"], "a weight must be"),
        (["fit", "t.csv", "--unlabelled", "-1"], "needs --label"),
        (["predict", "t.csv", "t.csv", "-o", "old.csv"], "not a saved fit"),
    ],
)
def test_a_failed_run_says_one_line_and_changes_no_file(command, tmp_path, words, cause):
    write("t.csv", [["a", "b"], *blobs(30)[0]])
    (tmp_path / "old.csv").write_text("old")
    (tmp_path / "link.csv").symlink_to("t.csv")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    (line,) = command(*words, status=1).err.splitlines()
    assert line.startswith("ppmix: error:") and cause in line
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def environment(tmp_path):
    home = {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    settings = {k: v for k, v in os.environ.items() if "CACHE" not in k} | home
    return settings | {"PYTHONPATH": os.path.dirname(ppmix.__path__[0])}


def python(tmp_path, *words):
    return subprocess.run(
        [sys.executable, *words],
        env=environment(tmp_path),
        capture_output=True,
        text=True,
        check=True,
    )


@pytest.mark.skipif(os.name != "posix", reason="needs signals and /dev/stdout")
@pytest.mark.parametrize("ending", ["closed pipe", "SIGTERM"])
def test_an_interrupted_run_leaves_no_copy_of_the_table(tmp_path, ending):
    ppmix.fit(blobs(90)[0], n_components=3).save("f.ppmix")
    write("t.csv", [["a", "b"], *blobs(5000)[0]])  # more than a pipe holds
    (tmp_path / "tmp").mkdir()
    with subprocess.Popen(
        [sys.executable, "-m", "ppmix", "predict", "f.ppmix", "t.csv"],
        env=environment(tmp_path) | {"TMPDIR": str(tmp_path / "tmp")},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        assert process.stdout.readline().startswith(b"a,b,cluster")
        if ending == "SIGTERM":
            process.terminate()
            process.stdout.read()
        process.stdout.close()
        assert process.stderr.read() == b"Columns used: a, b\n"
    assert process.returncode == 128 + (signal.SIGTERM if ending == "SIGTERM" else signal.SIGPIPE)
    assert not os.listdir("tmp")


def test_help_imports_no_numerical_library(tmp_path):
    done = python(tmp_path, "-X", "importtime", "-m", "ppmix", "fit", "--help")
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "--objective" in done.stdout and "argparse" in imported
    assert not imported & {"jax", "numpy", "duckdb", "matplotlib"}


def test_the_command_keeps_its_compiled_programs(tmp_path):
    np.save("x.npy", blobs(40_000)[0])
    done = python(tmp_path, "-m", "ppmix", "fit", "x.npy", "-k", "3")
    assert "3 Gaussian components on 40,000 x 2" in done.stdout
    assert list(tmp_path.rglob("ppmix/compiled/*program*"))
