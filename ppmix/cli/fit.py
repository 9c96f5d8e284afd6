"""Fit a mixture to the rows of a table, and print its summary."""

import json
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

import ppmix
from ppmix.cli.options import (
    KINDS,
    add_cut_argument,
    add_model_arguments,
    add_table_arguments,
    check_format,
    chosen_model,
    drafts,
)

# The attributes of a `Fit` that --json prints; `model_name` as "model".
_JSON_FIELDS = (
    "n_components n_rows columns classes model_name objective weights noise_weight means "
    "covariances df elbo log_evidence converged notes kinds level_probabilities group_weights"
)


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s FILE [options]"  # after --columns, FILE would be taken for a name
    add_table_arguments(parser)
    parser.add_argument(
        "--exclude", nargs="+", action="extend", metavar="NAME", help="columns to leave out"
    )
    parser.add_argument(
        "--kinds",
        nargs="+",
        action="extend",
        metavar="NAME=KIND",
        help=f"use a column as {' or '.join(KINDS)}",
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
        help="what weights and repeated rows are; by default, whole numbers are counts",
    )
    parser.add_argument(
        "-k", "--components", "--n-components", type=int, metavar="K", help="fix K, not find it"
    )
    parser.add_argument("--max-components", type=int, metavar="K", help="a ceiling on K")
    add_cut_argument(parser)
    add_model_arguments(parser)
    group = parser.add_argument_group("output")
    group.add_argument("--full", action="store_true", help="print every estimate, however many")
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
    from ppmix.cli import choosing, levels, reading, writing
    from ppmix.cli.extras import ExtraColumns

    if arguments.unlabelled is not None and not arguments.label:
        raise ValueError("--unlabelled needs --label, the column in which that value stands.")
    outputs = (arguments.save, arguments.plot, arguments.output)
    with drafts(outputs, reading.input_files(arguments.file)) as (saved, picture, table):
        check_format("--plot", picture, (".png", ".svg", ".pdf", ".jpg"), [".jpeg"])
        writing.check_output(table)
        with reading.opened(arguments) as sheet:
            label, weight = (n and sheet.column(n) for n in (arguments.label, arguments.weight))
            reserved = dict.fromkeys(sheet.columns_named(arguments.exclude), "excluded")
            described = ExtraColumns.named(sheet, arguments)
            reserved |= described.roles | {label: "the labels", weight: "the weights"}
            kinds = described.take_kinds(choosing.kinds(sheet, arguments.kinds))
            chosen = choosing.choose(sheet, arguments.columns, reserved, kinds)
            extras = described.read(chosen)
            stream = sys.stderr if arguments.json else sys.stdout
            print(chosen, *described.notes, sep="\n", file=stream, flush=True)
            fit = ppmix.fit(
                chosen.named,
                chosen_model(arguments, chosen.for_model(kinds)),
                arguments.objective,
                n_components=arguments.components,
                max_components=arguments.max_components,
                labels=label and levels.labels(sheet, label, arguments.unlabelled),
                unlabelled=None,  # such labels are blank by now, so a -1 that is left is a class
                sample_weight=weight and choosing.weights(sheet, weight),
                weighting=arguments.weighting,
                seed=arguments.seed,
                **extras,
            )
            # A cut that cannot be made must fail before any output is replaced.
            if table or arguments.json or arguments.n_clusters:
                clusters = fit.clusters(arguments.n_clusters)
            if table:
                writing.write_scores(sheet, clusters, chosen, extras, table)
        if saved:
            fit.save(saved)
        if picture:
            from matplotlib.figure import Figure

            figure = Figure(ppmix.plots.figure_size(len(chosen.used)), layout="constrained")
            ppmix.plots.mixture(
                fit,
                chosen.named,
                n_clusters=arguments.n_clusters,
                ax=figure.add_subplot(),
                **extras,
            )
            figure.savefig(picture, dpi=150)
    if arguments.json:
        fields = {name.removesuffix("_name"): getattr(fit, name) for name in _JSON_FIELDS.split()}
        fields["coefficients"] = fit.parameters["coefficients"] if arguments.covariates else None
        found = {name: getattr(clusters, name) for name in ("members", "weights", "classes")}
        fields = {"n_clusters": clusters.n_clusters, "clusters": found} | fields
        print(json.dumps(fields, indent=2, default=lambda array: array.tolist()))
    else:
        summary = fit.summary(n_clusters=arguments.n_clusters, full=arguments.full)
        print(f"\n{summary.replace('summary(full=True)', '--full')}")
