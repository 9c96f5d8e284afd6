"""The options that subcommands share, and the files that they write."""

import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from ppmix._util.atomic import replacing

KINDS = ("numeric", "categorical", "count")


def add_model_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("the model")
    group.add_argument(
        "--model",
        choices=("dnw", "student_t", "jeffreys", "dirichlet", "flat"),
        default="dnw",
        type=lambda name: name.lower().replace("-", "_"),
        help="dnw (the default) is Gaussian; student_t resists outliers",
    )
    group.add_argument(
        "--objective",
        choices=("vb", "byy", "mml", "map"),
        type=str.lower,
        default="vb",
        help="what the fit maximises; the default is vb, a bound on the evidence",
    )
    group.add_argument(
        "--covariance",
        choices=("full", "diag", "spherical", "tied", "factor", "tied_factor"),
        help="the default is full, or the best where the columns are many for the rows",
    )
    group.add_argument("--noise", action="store_true", help="add a uniform background component")
    group.add_argument("--seed", type=seed, default=0, help="of the starts; the default is 0")


def _whole_number(text: str, least: int) -> int:
    if not text.isdecimal() or int(text) < least:
        raise ArgumentTypeError(f"must be a whole number, {least} or more, not {text!r}")
    return int(text)


seed = partial(_whole_number, least=0)


def chosen_model(arguments: Namespace, kinds: Mapping[Hashable, str] | None = None) -> Any:
    """The model that `add_model_arguments` asked for; None leaves it to the fit."""
    from ppmix.models.named import named_model

    if arguments.model == "dnw" and not (arguments.covariance or arguments.noise or kinds):
        return None
    return named_model(arguments.model, arguments.covariance or "full", arguments.noise, kinds)


def add_cut_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--n-clusters",
        type=partial(_whole_number, least=1),
        metavar="C",
        help="join the components into so many clusters; by default the number is found",
    )


def add_table_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "file",
        type=Path,
        metavar="FILE",
        help="CSV, TSV, Parquet, .npy, or a folder of the last two",
    )
    parser.add_argument(
        "-c",
        "--columns",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="the columns to use, with commas or spaces between them",
    )
    group = parser.add_argument_group("columns that describe the rows")
    names: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "NAME"}
    group.add_argument("--groups", "--group", metavar="NAME", help="each row's sample or batch")
    group.add_argument(
        "--errors",
        **names,
        help="standard deviations of known errors: one for each column of numbers, in order, "
        "or COLUMN=ERROR",
    )
    group.add_argument("--covariates", **names, help="what the other columns are regressed on")
    group = parser.add_argument_group("text files, where their form cannot be told")
    group.add_argument("--separator", metavar="CHARACTER", help=r"between cells; \t for a tab")
    group.add_argument("--decimal", choices=(".", ","), metavar="MARK", help="'.' or ','")
    group.add_argument("--skip", type=int, metavar="LINES", help="lines above the table")
    group.add_argument("--header", action="store_true", default=None, help="it starts with names")
    group.add_argument("--no-header", action="store_false", dest="header", help="it does not")
    group.add_argument("--encoding", default="utf-8", help="such as cp1252 or utf-16")


def check_format(
    option: str, path: Path | None, named: Sequence[str], others: Iterable[str] = ()
) -> None:
    """Refuse an output whose suffix is neither one that the message names, nor one of `others`."""
    if path is not None and path.suffix.lower() not in (*named, *others):
        listed = f"{', '.join(named[:-1])} or {named[-1]}"
        raise ValueError(f"{option} writes {listed}, not {path.name!r}.")


@contextmanager
def drafts(outputs: Sequence[Path | None], inputs: Sequence[Path]) -> Iterator[list[Any]]:
    """A path to write for each output that is not None. Only a run that succeeds replaces them."""
    wanted = [path for path in outputs if path is not None]
    for index, path in enumerate(wanted):
        if any(_same_file(path, other) for other in inputs):
            raise ValueError(f"{path} is an input, which is never overwritten; choose a new name.")
        if any(_same_file(path, other) for other in wanted[:index]):
            raise ValueError(f"{path} is given for two outputs; choose a name for each.")
    with ExitStack() as stack:
        yield [path and stack.enter_context(replacing(path)) for path in outputs]


def _same_file(one: Path, other: Path) -> bool:
    if one.exists() and other.exists():
        return one.samefile(other)
    return os.path.realpath(one) == os.path.realpath(other)
