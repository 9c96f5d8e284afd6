"""A whole fit, K unknown, to rows on disk: its time, and the process's own peak memory (Linux).

    python benchmarks/scale.py [--rows 5000000 20000000] [--source memmap|parquet] [--folder DIR]

The rows have 8 columns and 10 clusters, and one more cluster holds 0.1% of them. The files take
64 bytes a row. Own memory leaves out the file's pages, which the system may drop at any time.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import duckdb
import numpy as np
from timing import CLOCKS, PeakMemory, clusters

import ppmix

PART = 500_000


def parts(n):
    for start in range(0, n, PART):
        x = clusters(min(PART, n - start), 8, 10, seed=start)[0]
        x[::1000] = 12 + np.random.default_rng(start).standard_normal(x[::1000].shape)
        yield start, x


def memmap(n, folder):
    rows = np.lib.format.open_memmap(folder / "x.npy", "w+", float, (n, 8))
    for start, x in parts(n):
        rows[start : start + len(x)] = x
    rows.flush()
    return np.load(folder / "x.npy", mmap_mode="r")


def parquet(n, folder):
    for start, x in parts(n):
        with duckdb.connect() as database:
            database.register("part", dict(zip("abcdefgh", x.T.copy())))
            database.table("part").write_parquet(str(folder / f"{start:012}.parquet"))
    return folder


def measured(name, work, n, clock):
    with PeakMemory() as memory:
        start = clock()
        result = work()
        spent = clock() - start
    print(f"  {name:10}{spent:7.1f} s {spent / n * 1e9:7,.0f} ns a row {memory.peak:6,.0f} MB")
    return result


def main():
    sources = {"memmap": memmap, "parquet": parquet}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", type=int, default=[5_000_000, 20_000_000])
    parser.add_argument("--source", choices=sources, default="memmap")
    parser.add_argument("--folder", help="where to put the temporary files")
    parser.add_argument("--clock", choices=CLOCKS, default="wall")
    args = parser.parse_args()
    for n in args.rows:
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            x = sources[args.source](n, Path(folder))
            print(f"{n:,} x 8 from a {args.source}", flush=True)
            run = partial(measured, n=n, clock=CLOCKS[args.clock])
            fit = run("fit", partial(ppmix.fit, x))
            run("predict", partial(fit.predict, x))
            print(f"  K = {fit.n_components} of 11, smallest weight {fit.weights.min():.2%}")


if __name__ == "__main__":
    main()
