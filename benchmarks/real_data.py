"""K, adjusted Rand index, held-out log density and time on real tables, beside the peers.

FOLDER/labelled/*.csv hold a header, and the reference class in their first column. FOLDER/*.csv
have no classes. K, the index and the time come from all rows. The density is the mean over all
rows, each predicted by a fit to the three quarters that it is not in.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import peers
from sklearn.metrics import adjusted_rand_score

import ppmix

OURS = {
    "ppmix": peers.timed(ppmix.fit, peers.declared),
    "byy": peers.timed(partial(ppmix.fit, objective="byy"), peers.declared),
    "select": peers.timed(lambda x: ppmix.select(x).best, peers.declared),
}
PEERS = {
    "sklearn-vb": peers.timed(peers.variational, peers.occupied),
    "sklearn-bic": peers.timed(
        partial(peers.bic_sweep, structures=peers.STRUCTURES, most=20), peers.declared
    ),
    "mclust": peers.mclust,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--methods", nargs="+", default=[*OURS, *PEERS], choices=[*OURS, *PEERS])
    parser.add_argument("--only", nargs="+", help="the names of some of the tables")
    parser.add_argument("--seed", type=int, default=0, help="of the folds")
    options = parser.parse_args()
    names = [name for name in options.methods if name != "mclust" or peers.has_mclust()]
    indices, wins = {name: [] for name in names}, []
    print("Each cell: K, adjusted Rand index, held-out log density, seconds.")
    print(f"| data | {' | '.join(names)} |\n|{'---|' * (len(names) + 1)}")
    for file in sorted(options.folder.glob("labelled/*.csv")) + sorted(
        options.folder.glob("*.csv")
    ):
        if options.only and file.stem not in options.only:
            continue
        x = np.loadtxt(file, delimiter=",", skiprows=1, ndmin=2)
        truth, x = (x[:, 0], x[:, 1:]) if file.parent.name == "labelled" else (None, x)
        fold = np.random.default_rng(options.seed).permutation(len(x)) % 4
        cells, density = [], {}
        for name in names:
            method = (OURS | PEERS)[name]
            whole = method(x, x)
            scores = [method(x[fold != j], x[fold == j]).held_out for j in range(4)]
            density[name] = np.average(scores, weights=np.bincount(fold))
            index = "-"
            if truth is not None:
                indices[name].append(adjusted_rand_score(truth, whole.labels))
                index = f"{indices[name][-1]:.2f}"
            cells.append(f"{whole.k}, {index}, {density[name]:.3f}, {whole.seconds:.1f}")
        rivals = [density[name] for name in names if name in PEERS]
        if truth is not None and rivals and "select" in names:
            wins.append(density["select"] >= max(rivals))
        known = "" if truth is None else f" ({len(set(truth))})"
        print(f"| {file.stem}{known} | {' | '.join(cells)} |", flush=True)
    print(f"| mean index | {' | '.join(f'{np.mean(indices[name]):.3f}' for name in names)} |")
    if wins:
        print(f"select is at least as good as the best peer on {sum(wins)} of {len(wins)} sets.")


if __name__ == "__main__":
    main()
