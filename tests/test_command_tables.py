"""The command on text columns, and with groups, errors and covariates."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ppmix
from ppmix.cli import main

RNG = np.random.default_rng(0)
Z = np.arange(120) % 2
TABLE = pd.DataFrame(
    {
        "y": (9 * Z + RNG.normal(size=120)).round(3),
        "e": RNG.uniform(0.1, 0.5, 120).round(3),
        "t": RNG.normal(size=120).round(3),
        "site": np.where(RNG.random(120) < 0.1 + 0.8 * Z, "007", "=1+1"),
        "colour": np.where(RNG.random(120) < 0.1 + 0.8 * Z, "$red^$", "blue\x1b[2J"),
    }
)


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE.to_csv("t.csv", index=False)

    def command(line, status=0):
        assert main(line.split()) == status
        return capsys.readouterr()

    return command


def densities(text):
    return pd.read_csv(io.StringIO(text)).log_density.to_numpy()


@pytest.mark.parametrize(
    ("option", "extras"),
    [
        ("--groups site", {"groups": TABLE.site}),
        ("--errors e", {"errors": TABLE.e}),
        ("--errors y=e", {"errors": TABLE.e}),
        ("--covariates t", {"covariates": TABLE.t}),
        ("--covariates t,site --plot p.png", {"covariates": TABLE[["t", "site"]]}),
    ],
    ids=range(5),
)
def test_extras_give_the_librarys_fit_and_predict_finds_them_by_name(command, option, extras):
    command(f"fit t.csv -c y -k 2 {option} --save f -o out.csv")
    expected = ppmix.fit(TABLE.y, n_components=2, **extras).score_samples(TABLE.y, **extras)
    np.testing.assert_allclose(densities(Path("out.csv").read_text()), expected, rtol=1e-6)
    for again in ("", option.removesuffix(" --plot p.png")):
        assert command(f"predict f t.csv {again}").out == Path("out.csv").read_text()


def test_names_stay_text(command):
    printed = command("fit t.csv -c y,colour -k 2 --groups site --save f -o o.csv --plot p.png").out
    assert "\x1b" not in printed and r"blue\x1b[2J" in printed and "007" in printed
    assert set(pd.read_csv("o.csv", dtype=str).site) == {"007", "'=1+1"}
    assert list(ppmix.load("f").group_weights) == ["007", "=1+1"]
    assert "not seen" not in command("predict f o.csv").err
    result = json.loads(command("fit t.csv -c y,colour -k 2 --groups site --json").out)
    assert list(result["group_weights"]) == ["007", "=1+1"]
    assert result["kinds"] == {"y": "numeric", "colour": "categorical"}


def test_unseen_levels_and_groups_are_unknown(command):
    command("fit t.csv -c y,colour -k 2 --groups site --save f")
    Path("new.csv").write_text("y,colour,site\n4,green,moon\n4,,sun\n")
    printed = command("predict f new.csv")
    assert "['green']" in printed.err and "['moon', 'sun']" in printed.err
    expected = ppmix.load("f").score_samples({"y": [4.0], "colour": [None]})
    np.testing.assert_allclose(densities(printed.out), expected.item())


def test_text_is_used_only_if_it_is_named_or_all_there_is(command):
    assert "Columns used: y, e, t\n" in command("fit t.csv -k 1").out
    assert "used: y, e, t, site\n" in command("fit t.csv -k 1 --kinds site=categorical").out
    TABLE[["site", "colour"]].assign(who=[f"p{n}" for n in range(120)]).to_csv("w.csv")
    printed = command("fit w.csv -k 1").out
    assert "Columns used: site, colour\n" in printed and "'who': nearly every value" in printed


def test_true_and_false_are_one_thing_in_every_format(command):
    flags = TABLE[["y"]].assign(flag=Z == 1, n=RNG.poisson(3, 120))
    flags.to_csv("b.csv", index=False)
    flags.to_parquet("b.parquet")
    command("fit b.csv -c y,flag,n -k 1 --kinds n=count --save f")
    fit = ppmix.fit(flags, ppmix.models.dnw(kinds={"n": "count"}), n_components=1)
    for file in ("b.csv", "b.parquet"):
        np.testing.assert_allclose(
            densities(command(f"predict f {file}").out), fit.score_samples(flags)
        )


@pytest.mark.parametrize(
    ("options", "column", "cell", "message"),
    [
        ("--groups site", "site", None, "Row 4 (line 5) of column 'site' is empty"),
        ("--covariates t", "t", None, "Row 4 (line 5) of column 't' is empty"),
        ("--errors e", "e", -1, "Row 4 (line 5) of column 'e' holds '-1.0'"),
        ("--errors e", "e", None, "Row 4 (line 5) of column 'e' is empty"),
        ("--errors e,t", "e", 1, "one column for each of ['y']"),
        ("--errors e --covariates e", "e", 1, "the errors and a covariate"),
        ("--kinds y=count", "e", 1, "Row 1 (line 2) of column 'y'"),
        ("--kinds y=ordinal", "e", 1, "COLUMN=KIND"),
    ],
)
def test_bad_cells_and_options_are_named(command, options, column, cell, message):
    table = TABLE.copy()
    table.loc[3, column] = cell
    table.to_csv("t.csv", index=False)
    assert message in command(f"fit t.csv -c y {options}", status=1).err


def test_a_first_row_of_levels_is_not_taken_for_names(command):
    TABLE[["site", "colour"]].replace("007", "a").to_csv("w.csv", index=False, header=False)
    assert "--no-header" in command("fit w.csv", status=1).err
    assert "on 120 x 2 rows" in command("fit w.csv --no-header -k 1").out


@pytest.mark.parametrize(
    ("codes", "file", "options", "n_slopes"),
    [
        (["001", "002", "010"], "c.csv", "", 2),
        (["001", "002", "010"], "c.parquet", "", 2),
        (["001", "002", "010"], "c.csv", "--kinds site=numeric", 1),
        ([1, 2, 10], "c.csv", "", 1),
        ([1, 2, 10], "c.csv", "--kinds site=categorical", 2),
        (["1", "2", "10"], "category.parquet", "", 2),
    ],
)
def test_a_coded_covariate_has_a_slope_for_each_level(command, codes, file, options, n_slopes):
    level = np.arange(120) % 3
    table = pd.DataFrame({"y": TABLE.t + 5 * (level == 1), "site": np.take(codes, level)})
    table = table.astype({"site": "category"}) if "category" in file else table
    (table.to_csv if file.endswith("csv") else table.to_parquet)(file, index=False)
    found = command(f"fit {file} --covariates site -k 1 --json --save f.ppmix {options}")
    assert np.shape(json.loads(found.out)["coefficients"]) == (1, 1, n_slopes)
    site = table.site.astype("category" if n_slopes == 2 else float)
    expected = ppmix.fit(table.y, covariates=site, n_components=1)
    scores = densities(command(f"predict f.ppmix {file}").out)
    np.testing.assert_allclose(scores, expected.score_samples(table.y, covariates=site), atol=1e-3)
