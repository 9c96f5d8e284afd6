"""Fit a mixture to the rows of a table, and print its summary."""

import json
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ppmix
from ppmix.cli.options import add_model_arguments, add_table_arguments, chosen_model, drafts

if TYPE_CHECKING:
    from ppmix.result import Fit


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s FILE [options]"  # after --columns, FILE would be taken for a name
    add_table_arguments(parser)
    parser.add_argument(
        "--exclude", nargs="+", action="extend", metavar="NAME", help="columns to leave out"
    )
    parser.add_argument(
        "--label", "--labels", metavar="NAME", help="the column of classes; empty is unlabelled"
    )
    parser.add_argument(
        "--unlabelled", metavar="VALUE", help="a label that marks a row as unlabelled, such as -1"
    )
    parser.add_argument("--weight", "--weights", metavar="NAME", help="the column of row weights")
    parser.add_argument(
        "--weighting",
        choices=("counts", "sampling"),
        help="what the weights are; by default, whole numbers are counts",
    )
    parser.add_argument(
        "-k", "--components", "--n-components", type=int, metavar="K", help="fix K, not find it"
    )
    parser.add_argument("--max-components", type=int, metavar="K", help="a ceiling on K")
    add_model_arguments(parser)
    group = parser.add_argument_group("output")
    group.add_argument("--json", action="store_true", help="print the result alone, as JSON")
    group.add_argument("--save", type=Path, metavar="FIT", help="save the fit, for ppmix predict")
    group.add_argument("--plot", type=Path, metavar="IMAGE", help="draw it: .png, .svg or .pdf")
    group.add_argument(
        "-o",
        "--output",
        "--clusters",
        type=Path,
        metavar="TABLE",
        help="write the rows with their clusters: .csv, .tsv or .parquet",
    )


def run(arguments: Namespace) -> None:
    from ppmix.cli import choosing, reading, writing

    if arguments.unlabelled is not None and not arguments.label:
        raise ValueError("--unlabelled needs --label, the column in which that value stands.")
    if arguments.weighting and not arguments.weight:
        raise ValueError("--weighting needs --weight, the column of weights.")
    options = {"weighting": arguments.weighting} if arguments.weighting else {}
    outputs = (arguments.save, arguments.plot, arguments.output)
    with drafts(outputs, reading.input_files(arguments.file)) as (saved, picture, table):
        figure = picture and _figure_for(picture)
        writing.check_format(table)
        with reading.opened(arguments) as sheet:
            label, weight = (n and sheet.column(n) for n in (arguments.label, arguments.weight))
            spoken_for = dict.fromkeys(sheet.columns_named(arguments.exclude), "excluded")
            spoken_for |= {label: "the labels", weight: "the weights"}
            chosen = choosing.choose(sheet, arguments.columns, spoken_for)
            print(chosen, file=sys.stderr if arguments.json else sys.stdout, flush=True)
            fit = ppmix.fit(
                chosen.named,
                chosen_model(arguments),
                arguments.objective,
                n_components=arguments.components,
                max_components=arguments.max_components,
                labels=label and choosing.labels(sheet, label, arguments.unlabelled),
                unlabelled=None,  # such labels are blank by now, so a -1 that is left is a class
                sample_weight=weight and choosing.weights(sheet, weight),
                seed=arguments.seed,
                **options,
            )
            if table:
                writing.write_scores(sheet, fit, chosen, table)
        if saved:
            fit.save(saved)
        if figure:
            figure.set_size_inches(ppmix.plots.figure_size(len(chosen.used)))
            ppmix.plots.mixture(fit, chosen.x, ax=figure.add_subplot())
            figure.savefig(picture, dpi=150)
    print(json.dumps(_as_json(fit), indent=2) if arguments.json else f"\n{fit.summary()}")


def _figure_for(picture: Path) -> Any:
    from matplotlib.figure import Figure

    if picture.suffix.lower() not in (".png", ".svg", ".pdf", ".jpg", ".jpeg"):
        raise ValueError(f"--plot writes .png, .svg, .pdf or .jpg, not {picture.name!r}.")
    return Figure(layout="constrained")


def _as_json(fit: "Fit") -> dict[str, Any]:
    return {
        "n_components": fit.n_components,
        "n_rows": fit.n_rows,
        "columns": fit.columns,
        "classes": fit.classes,
        "model": fit.model_name,
        "objective": fit.objective,
        "weights": fit.weights.tolist(),
        "noise_weight": fit.noise_weight,
        "means": fit.means.tolist(),
        "covariances": fit.covariances.tolist(),
        "df": None if fit.df is None else fit.df.tolist(),
        "elbo": fit.elbo,
        "log_evidence": fit.log_evidence,
        "converged": bool(fit.converged),
        "notes": fit.notes,
    }
