"""Mixtures of regressions with K unknown, beside flexmix's `stepFlexmix`.

python benchmarks/regressions.py [--rows 20000] [--seed 0] [--data FOLDER] [--no-peer]

flexmix needs R. It runs K = 1 to 6 from three starts each, which is its default number, and takes
the K of least BIC. With a data folder, the lines of `tables/tonedata.csv` are printed too.
"""

import argparse
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

import ppmix

# The slopes on each covariate, the intercepts and the residual sd.
PROBLEMS = {
    "three crossing lines": ([[2], [-2], [0]], [0, 1, 2], 0.4),
    "four planes": ([[1, 0, 1], [-1, 1, 0], [0, -1, 1], [1, 1, -1]], [0, 0, 1, -1], 0.5),
}

_FLEXMIX = """
suppressMessages(library(flexmix)); set.seed(0)
rows <- read.table("rows"); new <- read.table("new")
formula <- reformulate(names(rows)[-1], "V1")
took <- system.time(fits <- stepFlexmix(formula, data = rows, k = 1:6, verbose = FALSE))
fit <- getModel(fits, "BIC")
fitted <- matrix(unlist(parameters(fit)), ncol = fit@k); last <- nrow(fitted)
means <- cbind(1, as.matrix(new[-1])) %*% fitted[-last, , drop = FALSE]
density <- dnorm(new$V1, means, rep(fitted[last, ], each = nrow(new))) %*% prior(fit)
cat(fit@k, took[["elapsed"]], mean(log(density)))
"""


def draw(problem, n, rng):
    """(n, 1 + p) the response, and then the covariates."""
    slopes, intercepts, sd = map(np.asarray, problem)
    z = rng.integers(len(slopes), size=n)
    c = rng.uniform(-2, 2, (n, slopes.shape[1]))
    y = np.vecdot(slopes[z], c) + intercepts[z] + sd * rng.standard_normal(n)
    return np.column_stack([y, c])


def ours(rows, new):
    """K, seconds and the mean log density of the new rows."""
    start = time.perf_counter()
    fit = ppmix.fit(rows[:, 0], covariates=rows[:, 1:])
    seconds = time.perf_counter() - start
    return fit.n_components, seconds, fit.score_samples(new[:, 0], covariates=new[:, 1:]).mean()


def flexmix(rows, new):
    with tempfile.TemporaryDirectory() as folder:
        np.savetxt(Path(folder, "rows"), rows)
        np.savetxt(Path(folder, "new"), new)
        command = ["Rscript", "-e", _FLEXMIX]
        run = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    k, seconds, held_out = map(float, run.stdout.split())
    return int(k), seconds, held_out


def tone_lines(folder):
    stretch, tuned = np.loadtxt(folder / "tables/tonedata.csv", delimiter=",", skiprows=1).T
    fit = ppmix.fit(tuned, covariates=stretch)
    columns = (fit.weights, fit.parameters["intercepts"], fit.parameters["coefficients"])
    print("tonedata: weight, intercept, slope, sd")
    print(np.column_stack([*map(np.ravel, columns), np.sqrt(fit.variances)]).round(3))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--no-peer", action="store_true")
    options = parser.parse_args()
    methods = {"ppmix": ours}
    if shutil.which("Rscript") and not options.no_peer:
        methods["flexmix"] = flexmix
    few = draw(PROBLEMS["four planes"], 100, np.random.default_rng(0))
    ours(few, few)  # so that no import is timed, as none is in R
    rng = np.random.default_rng(options.seed)
    print("| Problem | Method | K | Seconds | Held-out log density |\n|---|---|---|---|---|")
    for name, problem in PROBLEMS.items():
        rows, new = draw(problem, options.rows, rng), draw(problem, 100_000, rng)
        for label, method in methods.items():
            k, seconds, held_out = method(rows, new)
            print(f"| {name} | {label} | {k} | {seconds:.2f} | {held_out:.5f} |", flush=True)
    if options.data:
        tone_lines(options.data)


if __name__ == "__main__":
    main()
