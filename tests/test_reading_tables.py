"""The command's reader, on files as people save them."""

import argparse
import gzip

import duckdb
import numpy as np
import pytest

import ppmix
from ppmix.cli import choosing, reading
from ppmix.cli.options import add_table_arguments

CLEAN = ppmix.datasets.path("faithful").read_text()
HEADER, *LINES = CLEAN.splitlines()
BODY = "\n".join(LINES) + "\n"
FAITHFUL = ppmix.datasets.faithful()


def german(text):
    return text.replace(",", ";").replace(".", ",")


def with_line(index, line):
    return "\n".join([HEADER, *LINES[:index], line, *LINES[index + 1 :]]) + "\n"


def chosen_from(path, *options):
    parser = argparse.ArgumentParser()
    add_table_arguments(parser)
    arguments = parser.parse_args([str(path), *options])
    with reading.opened(arguments) as sheet:
        return choosing.choose(sheet, arguments.columns, {})


@pytest.fixture
def read(tmp_path):
    def read(content, *options, name="table.csv"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return chosen_from(path, *options)

    return read


SAME = {
    "semicolons": CLEAN.replace(",", ";"),
    "semicolons and decimal commas": german(CLEAN),
    "tabs": CLEAN.replace(",", "\t"),
    "tabs and decimal commas": german(CLEAN).replace(";", "\t"),
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 5),
    "blank lines": "\n\n" + CLEAN.replace("\n", "\n\n"),
    "a line of spaces": with_line(0, LINES[0] + "\n  "),
    "rows of separators": CLEAN + ",\n,\n",
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "spaces after separators": CLEAN.replace(",", ", "),
    "title": "Old Faithful\n" + CLEAN,
    "title and blank line": "Old Faithful\n\n" + CLEAN,
    "padded title": "Old Faithful,\n,\n" + CLEAN,
    "padded title of two lines": "Old Faithful,\nYellowstone,\n" + CLEAN,
    "dashes for units": f"{HEADER}\n-,-\n{BODY}",
    "sep line": "sep=;\n" + german(CLEAN),
    "all at once": "\ufeff" + ("Geysir\n\n" + german(CLEAN) + "\n").replace("\n", "\r\n"),
}


@pytest.mark.parametrize("form", SAME)
def test_a_saved_form_reads_like_the_clean_file(read, form):
    chosen = read(SAME[form])
    assert list(chosen.named) == ["eruptions", "waiting"]
    np.testing.assert_array_equal(chosen.x, FAITHFUL)


@pytest.mark.parametrize(
    "text",
    [BODY, german(BODY), "\ufeff" + BODY, "Geyser\n" + BODY, german(BODY.replace("\n", ".0\n"))],
    ids=range(5),
)
def test_without_a_header_the_first_row_is_kept(read, text):
    np.testing.assert_array_equal(read(text).named, FAITHFUL)


@pytest.mark.parametrize("spelling", ["", "NA", "n/a", "NaN", "#N/A", "NULL", "?", " NA "])
def test_missing_cells(read, spelling):
    expected = FAITHFUL.copy()
    expected[0, 0] = np.nan
    np.testing.assert_array_equal(read(with_line(0, f"{spelling},79")).x, expected)


@pytest.mark.parametrize("top", ["a, in cm;b, in kg;name\n", ""])
def test_decimal_commas_are_not_taken_for_separators(read, top):
    assert read(top + "1,5;2,5;x\n1,1;2,7;y\n").x.tolist() == [[1.5, 2.5], [1.1, 2.7]]
    assert read("a,b\n1,5\n2,25\n").x.tolist() == [[1, 5], [2, 25]]


def test_decimal_commas_in_every_cell_below_a_title(read):
    assert read("Title\na;b\n1,5;2,5\n1,1;2,7\n").x.tolist() == [[1.5, 2.5], [1.1, 2.7]]


def test_a_comma_in_every_name_is_not_taken_for_a_separator(read):
    assert read("name;v\nLee, A;1,5\nBo, B;2,5\n").x.tolist() == [[1.5], [2.5]]


def test_a_missing_cell_does_not_make_a_header_of_the_first_row(read):
    assert len(read("NA,79\n" + BODY).x) == 273


REFUSED = {
    "stray word": (with_line(99, "oops,70"), r"Row 100 \(line 101\) of column 'eruptions'.*'oops'"),
    "late stray word": (CLEAN + BODY * 100 + "3,x\n", r"Row 27473 .* of column 'waiting'"),
    "stray word with commas": (german(with_line(4, "oops,70")), r"Row 5 .*'eruptions'"),
    "a code among numbers": (with_line(4, "4_5,70"), "Row 5 .*'4_5'"),
    "two signs": (with_line(4, "+-4,70"), r"Row 5 .*'\+-4'"),
    "two headers": ("Length,Time\n" + CLEAN, "line 2.*--skip 1"),
    "spreadsheet error": (with_line(4, "#DIV/0!,70"), "Row 5 .*#DIV/0!"),
    "one decimal comma": (with_line(4, '"4,5",70'), "Row 5 .*'4,5'"),
    "infinity": (with_line(4, "inf,70"), "Row 5 .*not a finite number"),
    "long last line": (CLEAN + "1,2,3\n", "Line 274.*3 cells"),
    "two tables": (CLEAN + "a,b,c\n1.5,2,3\n", "Line 274.*3 cells"),
    "long line": (with_line(2, "1,2,3"), "Line 4.*3 cells"),
    "short line": (with_line(2, "1"), "Line 4.*1 cell,"),
    "word in a first row": ("oops,79\n" + BODY, "--header or --no-header"),
    "numbered columns": ("0,1\n" + BODY, "--header or --no-header"),
    "years": ("country,2019,2021\nA,1.5,2.5\nB,1.1,2.7\n", "--header or --no-header"),
    "one column with commas": ("v\n1,5\n2,5\n", "--separator"),
    "thousands and decimals in every line": ("a;b\n1.234,5;2,5\n1.000,5;3,5\n", "--separator"),
    "open quote": ('a,b\n1.5,x\n2.5,"y\n3.5,z\n', "quote"),
    "title with a comma": ("Old Faithful, 1990\n\n" + CLEAN, "--skip 2"),
    "units": (f"{HEADER}\nmin,min\n{BODY}", "line 2.*'min'.*units"),
    "some units": (f"{HEADER}\n-,min\n{BODY}", "line 2.*'min'.*units"),
    "total": (CLEAN + "948.677,19284\n", "Row 273 .*total"),
    "thousands or decimals": ('v\n"9,172"\n"9,350"\n', "--decimal"),
    "spaces": (CLEAN.replace(",", " "), "--separator"),
    "repeated name": ("a,a\n" + BODY, "named 'a'"),
    "Windows text": (("größe,b\n" + BODY).encode("cp1252"), "--encoding"),
    "UTF-16": (CLEAN.encode("utf-16"), "--encoding"),
    "empty": ("", "no rows"),
    "header alone": (HEADER + "\n", "no rows"),
}


@pytest.mark.parametrize("form", REFUSED)
def test_a_doubtful_file_is_refused_with_the_cause(read, form):
    content, cause = REFUSED[form]
    with pytest.raises(ValueError, match=cause):
        read(content)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("0,1\n" + BODY, ["--header"]),
        ("Old Faithful, 1990\n\n" + CLEAN, ["--skip", "2"]),
        (CLEAN.replace(",", " "), ["--separator", " "]),
        (CLEAN.encode("utf-16"), ["--encoding", "utf-16"]),
    ],
    ids=["header", "skip", "separator", "encoding"],
)
def test_the_remedy_that_a_message_names_works(read, content, options):
    np.testing.assert_array_equal(read(content, *options).x, FAITHFUL)


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["9,172", "9,350"], ["--decimal", "."], [9172, 9350]),
        (["9,172", "9,350"], ["--decimal", ","], [9.172, 9.35]),
        (["1,234.5", "12.5"], [], [1234.5, 12.5]),
        (["1.234,5", "2.000"], [], [1234.5, 2000]),
        (["1\u00a0234,5", "\u22122"], [], [1234.5, -2]),
    ],
)
def test_marks_in_numbers(read, cells, options, expected):
    text = "name;v\n" + "".join(f"a;{cell}\n" for cell in cells)
    assert read(text, *options).x[:, 0].tolist() == expected


@pytest.mark.parametrize(
    ("name", "value", "is_left_out"),
    [
        ("", lambda i: 3 * i, True),
        ("n", lambda i: i + 1, True),
        ("CustomerID", lambda i: i * 7919 % 10007, True),
        ("patient_id", lambda i: i // 3, True),
        ("row", lambda i: "" if i == 9 else 3 * i, True),
        ("participant", lambda i: 101 + i + i // 10, True),
        ("velocity", lambda i: i * i, False),
        ("acid", lambda i: i % 7, False),
        ("heat_index", lambda i: i % 40, False),
    ],
)
def test_identifiers_are_left_out_unless_asked_for(read, name, value, is_left_out):
    text = "\n".join([f"{name},{HEADER}", *(f"{value(i)},{line}" for i, line in enumerate(LINES))])
    chosen = read(text)
    assert chosen.x.shape[1] == 3 - is_left_out
    assert ("identifier" in str(chosen)) == is_left_out
    assert read(text, "--columns", f"{name or 'x0'},waiting").x[5].tolist() == [value(5), 55]


@pytest.mark.parametrize(
    ("name", "first", "is_left_out"),
    [
        ("visit date", 45352, True),
        ("BirthDate", 9000.5, True),
        ("DATE", 20240301, True),
        ("created_at", 1709251200, True),
        ("salary", 45352, False),
        ("candidate", 45352, False),
        ("sales_to_date", 45352, False),
        ("days since date", 3, False),
    ],
)
def test_dates_written_as_numbers_are_left_out_unless_asked_for(read, name, first, is_left_out):
    lines = (f"{first + 100 * (i % 30)},{line}" for i, line in enumerate(LINES))
    text = "\n".join([f"{name},{HEADER}", *lines])
    chosen = read(text)
    assert chosen.x.shape[1] == 3 - is_left_out
    assert ("looks like dates" in str(chosen)) == is_left_out
    assert read(text, "--columns", name).x[0].tolist() == [first]


def test_only_dashes_below_the_header_are_passed_over(read):
    assert "Skipped line 2" in str(read(SAME["dashes for units"]))
    assert len(read(with_line(0, "NA,NA")).x) == len(read(with_line(1, "-,-")).x) == 272


def test_other_formats_and_paths(read, tmp_path):
    np.save(tmp_path / "x.npy", FAITHFUL)
    duckdb.read_csv(str(ppmix.datasets.path("faithful"))).write_parquet(str(tmp_path / "x.parquet"))
    parquet = (tmp_path / "x.parquet").read_bytes()
    for chosen in (
        chosen_from(tmp_path / "x.npy"),
        read(parquet, name="year=2020/[x].parquet"),
        read(gzip.compress(CLEAN.encode()), name="x.csv.gz"),
    ):
        np.testing.assert_array_equal(chosen.x, FAITHFUL)
        assert not chosen.left_out
    with pytest.raises(ValueError, match=r"cut\.parquet"):
        read(parquet[:-20], name="cut.parquet")
    np.save(tmp_path / "objects.npy", np.array([{}], dtype=object))
    with pytest.raises(ValueError, match="of numbers"):
        chosen_from(tmp_path / "objects.npy")
