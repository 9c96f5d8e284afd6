"""The cost of one sweep under each objective, update included, as a multiple of VB's."""

import argparse
import time

import numpy as np

import ppmix

OBJECTIVES = ("vb", "map", "mml", "byy", "dirichlet-byy", "predictive-byy")
SIZES = [(300, 2, 5), (300, 5, 3), (5000, 8, 10), (200_000, 2, 10), (200_000, 8, 10)]


def timed(name, clock, seconds):
    """The objective of this name, appending the duration of each step to `seconds`."""

    class Timed(type(ppmix.objectives.as_objective(name))):
        def step(self, state, sweep):
            start = clock()
            state = super().step(state, sweep)
            seconds.append(clock() - start)
            return state

    return Timed()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--cpu", action="store_true", help="CPU time, for a busy machine")
    options = parser.parse_args()
    clock = time.process_time if options.cpu else time.perf_counter

    print("| N | d | K | vb, ms |", " | ".join(OBJECTIVES[1:]), "|")
    print("|---" * (len(OBJECTIVES) + 3) + "|")
    for n, d, k in SIZES:
        rng = np.random.default_rng(0)
        centres = 4 * rng.standard_normal((k, d))
        x = centres[rng.integers(k, size=n)] + rng.standard_normal((n, d))
        seconds = {name: [] for name in OBJECTIVES}
        # In turns, so that a change in the machine's load falls on all alike.
        for name in OBJECTIVES * options.repeats:
            model = ppmix.models.dnw(mean="free" if name == "predictive-byy" else None)
            objective = timed(name, clock, seconds[name])
            ppmix.fit(x, model, objective, n_components=k, init=centres, tol=0, max_iter=12)
        vb, *others = (np.median(seconds[name]) for name in OBJECTIVES)
        ratios = " | ".join(f"{other / vb:.2f}" for other in others)
        print(f"| {n:,} | {d} | {k} | {1000 * vb:.2f} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
