"""Give new rows their cluster, its probability and their log density under a saved fit."""

import shutil
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

import ppmix
from ppmix.cli.options import add_cut_argument, add_table_arguments, drafts


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s FIT FILE [options]"
    parser.add_argument("fit", type=Path, metavar="FIT", help="from ppmix fit --save, or fit.save")
    add_table_arguments(parser)
    add_cut_argument(parser)
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="TABLE",
        help="write .csv, .tsv or .parquet; the default prints CSV",
    )


def run(arguments: Namespace) -> None:
    from ppmix.cli import choosing, reading, writing
    from ppmix.cli.extras import ExtraColumns

    inputs = [arguments.fit, *reading.input_files(arguments.file)]
    with drafts([arguments.output], inputs) as (table,):
        writing.check_output(table)
        fit = ppmix.load(arguments.fit)
        clusters = fit.clusters(arguments.n_clusters)
        with reading.opened(arguments) as sheet:
            described = ExtraColumns.like(fit, sheet, arguments)
            chosen = choosing.choose_like(fit, sheet, arguments.columns, described.roles)
            extras = described.read(chosen, fit)
            print(chosen, *described.notes, sep="\n", file=sys.stderr)
            written = table or sheet.scratch / "scores.csv"
            writing.write_scores(sheet, clusters, chosen, extras, written)
            if table is None:
                with written.open("rb") as scores:
                    shutil.copyfileobj(scores, sys.stdout.buffer)
