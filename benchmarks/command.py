"""Time the command: reading a large table against fitting it, and whole runs in new processes.

python benchmarks/command.py [--rows 1000000]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd

import ppmix
from ppmix.cli import choosing, reading
from ppmix.cli.options import add_table_arguments


def timed(work, *arguments, **options):
    """The result, with the wall and CPU seconds."""
    wall, cpu = time.perf_counter(), time.process_time()
    result = work(*arguments, **options)
    return result, time.perf_counter() - wall, time.process_time() - cpu


def read(path):
    parser = argparse.ArgumentParser()
    add_table_arguments(parser)
    with reading.opened(parser.parse_args([str(path)])) as sheet:
        return choosing.choose(sheet, None, {}).x


def write(path, n, d, k):
    rng = np.random.default_rng(1)
    x = 4 * rng.standard_normal((k, d))[rng.integers(k, size=n)] + rng.standard_normal((n, d))
    duckdb.from_df(pd.DataFrame(x.round(6)).add_prefix("v")).write_csv(str(path))


def command(folder, *words):
    settings = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(folder / "compiled")}
    line = [sys.executable, "-m", "ppmix", *map(str, words)]
    return timed(subprocess.run, line, env=settings, check=True, capture_output=True)[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    n = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        table, fit = folder / "table.csv", ppmix.fit
        print(f"{n:,} rows; wall (CPU) seconds; each fit compiles, as in the command")
        for d, k in ((2, 3), (8, 10)):
            write(table, n, d, k)
            x, *ours = timed(read, table)
            _, *peer = timed(pd.read_csv, table)
            _, *fitting = timed(fit, x)
            print(
                f"d = {d}, K = {k}: read {ours[0]:.2f} ({ours[1]:.2f}), "
                f"pandas {peer[0]:.2f} ({peer[1]:.2f}), fit {fitting[0]:.2f} ({fitting[1]:.2f}), "
                f"read / fit {ours[0] / fitting[0]:.2f} ({ours[1] / fitting[1]:.2f})"
            )
        print("New processes, wall seconds")
        print(f"--help {command(folder, '--help'):.2f}")
        print(f"fit faithful.csv {command(folder, 'fit', ppmix.datasets.path('faithful')):.2f}")
        write(table, 50_000, 8, 10)
        for cache in ("empty", "filled"):
            print(f"fit 50,000 x 8, cache {cache} {command(folder, 'fit', table):.2f}")


if __name__ == "__main__":
    main()
