"""Whole fits with K unknown, beside scikit-learn: 300 x 5, 200,000 x 8, and skewed rows."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import peers
from sklearn.mixture import GaussianMixture
from table7 import Setting, draw
from timing import seconds

import ppmix

NEW_PROCESS = {
    "ppmix": "import ppmix; ppmix.fit(x)",
    "peer": "from sklearn.mixture import GaussianMixture as G;"
    "[G(k, random_state=0).fit(x).bic(x) for k in range(1, 26)]",
}


def small():
    tables = [draw(Setting(), seed) for seed in range(2000, 2006)]
    ppmix.fit(tables[0]), peers.bic_sweep(tables[0])
    ours, theirs = (
        seconds(lambda fit=fit: [fit(x) for x in tables[1:]], repeats=2) / 5
        for fit in (ppmix.fit, peers.bic_sweep)
    )
    print(
        f"300 x 5, warm: {ours:.2f} s; BIC sweep {theirs:.2f} s; {theirs / ours:.1f} times faster"
    )
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "x"), tables[0])

        def new_process(code):
            command = [sys.executable, "-c", f"import numpy; x = numpy.load('x.npy'); {code}"]
            return seconds(lambda: subprocess.run(command, cwd=folder, check=True), repeats=3)

        cold, peer = map(new_process, NEW_PROCESS.values())
    print(
        f"300 x 5, new process: {cold:.2f} s, which is {cold / peer:.2f} times the sweep in a new "
        f"process ({peer:.2f} s) and {cold / theirs:.2f} times the warm sweep"
    )


def rare_cluster(seed, n=200_000):
    """Ten clusters, and one more with 0.1% of the rows."""
    rng = np.random.default_rng(seed)
    means, roots = (
        3 * rng.standard_normal((11, 8)),
        np.eye(8) + 0.2 * rng.standard_normal((11, 8, 8)),
    )
    z = rng.choice(11, n, p=[0.0999] * 10 + [0.001])
    return means[z] + np.einsum("nij,nj->ni", roots[z], rng.standard_normal((n, 8)))


def large():
    tables = [rare_cluster(seed) for seed in range(2000, 2006)]
    cold, *warm = (peers.timed(ppmix.fit, peers.declared)(x, x[:1]) for x in tables)
    peer = peers.timed(peers.variational, peers.occupied)(tables[0], tables[0][:1])
    typical = np.median([result.seconds for result in warm])
    print(f"200,000 x 8: K = {[result.k for result in (cold, *warm)]} on six data sets")
    print(f"BayesianGaussianMixture(25): {peer.seconds:.0f} s, K = {peer.k}")
    for name, took in (("first fit", cold.seconds), ("later fits", typical)):
        print(f"{name}: {took:.2f} s, {peer.seconds / took:.0f} times faster")


def skewed(seed, spread):
    """Three clusters of Gamma(2) columns, which Gaussians can only tile."""
    rng = np.random.default_rng(seed)
    centres = rng.normal(0, spread, (3, 4))
    x, new = rng.gamma(2, size=(2, 200_000, 4)) + centres[rng.integers(3, size=(2, 200_000))]
    fits = []
    cold, warm = (seconds(lambda: fits.append(ppmix.fit(x))) for _ in range(2))
    peer = np.median(
        [seconds(lambda s=s: GaussianMixture(3, random_state=s).fit(x)) for s in range(3)]
    )
    fit = fits[0]
    print(f"200,000 x 4: K = {fit.n_components}, held-out {fit.score_samples(new).mean():.4f}")
    for name, took in (("first fit", cold), ("second fit", warm)):
        print(f"{name}: {took:.1f} s, or {took / peer:.0f} climbs of GaussianMixture(3)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["small", "large", "skewed"])
    parser.add_argument("--seed", type=int, default=0, help="of the skewed rows")
    parser.add_argument("--spread", type=float, default=10, help="of their centres")
    args = parser.parse_args()
    {"small": small, "large": large, "skewed": lambda: skewed(args.seed, args.spread)}[args.job]()
