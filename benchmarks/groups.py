"""What `groups=` adds to the time of a sweep, the update of the weights included.

    python benchmarks/groups.py [--rows 1000000] [--clock cpu]

A sweep's time is the difference between a long and a short fit at `tol=0`. The rows of the groups
are shuffled, which is the worst order for the cache.
"""

import argparse
from functools import partial

import numpy as np
from timing import CLOCKS

import ppmix

SHORT = 5


def grouped_rows(n, d, k, n_groups, rng):
    """Overlapping Gaussians, whose weights vary between the groups."""
    means = rng.normal(0, 2, (k, d))
    groups = rng.integers(n_groups, size=n)
    running = np.cumsum(rng.dirichlet(np.full(k, 5.0), n_groups), axis=1)
    z = (running[groups, :-1] < rng.random((n, 1))).sum(1)
    return means[z] + rng.standard_normal((n, d)), groups, means


def seconds_a_sweep(fit, args):
    def seconds(sweeps):
        start = CLOCKS[args.clock]()
        fit(max_iter=sweeps)
        return CLOCKS[args.clock]() - start

    seconds(SHORT)  # compiles
    short, long = (min(seconds(n) for _ in range(args.repeats)) for n in (SHORT, args.sweeps))
    return (long - short) / (args.sweeps - SHORT)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--groups", type=int, nargs="+", default=[2, 1000])
    parser.add_argument("--shapes", nargs="+", default=["2x3", "8x10"], help="columns x K")
    parser.add_argument("--sweeps", type=int, default=45)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--clock", choices=CLOCKS, default="wall")
    args = parser.parse_args()
    for shape in args.shapes:
        d, k = map(int, shape.split("x"))
        for n_groups in args.groups:
            x, groups, means = grouped_rows(args.rows, d, k, n_groups, np.random.default_rng(0))
            fit = partial(ppmix.fit, x, n_components=k, init=means, tol=0)
            without = seconds_a_sweep(fit, args)
            with_groups = seconds_a_sweep(partial(fit, groups=groups), args)
            print(
                f"d = {d}, K = {k}, {n_groups} groups: {1e3 * with_groups:.1f} ms, against "
                f"{1e3 * without:.1f} ms without: {with_groups / without:.2f} times"
            )


if __name__ == "__main__":
    main()
