"""The peers that choose K: scikit-learn's two ways, and mclust."""

import shutil
import subprocess
import tempfile
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import BayesianGaussianMixture, GaussianMixture

warnings.filterwarnings("ignore", category=ConvergenceWarning)
STRUCTURES = ("full", "tied", "diag", "spherical")

_MCLUST = """
suppressMessages(library(mclust)); set.seed(0)
x <- as.matrix(read.table("x")); new <- as.matrix(read.table("new"))
forms <- if (ncol(x) > 10) c("EII", "VII", "EEI", "VEI", "EVI", "VVI", "EEE", "EEV", "VVV")
took <- system.time(fit <- Mclust(x, G = 1:20, modelNames = forms, verbose = FALSE))[["elapsed"]]
density <- dens(new, modelName = fit$modelName, parameters = fit$parameters, logarithm = TRUE)
cat(fit$G, took, mean(density), fit$classification)
"""


class Result(NamedTuple):
    k: int
    seconds: float
    held_out: float  # the mean log density of the new rows
    labels: np.ndarray


def timed(fit, count):
    """A method `(x, new) -> Result`, from a function that returns a fitted model."""

    def method(x, new):
        start = time.perf_counter()
        model = fit(x)
        seconds, labels = time.perf_counter() - start, model.predict(x)
        return Result(count(model, labels), seconds, model.score_samples(new).mean(), labels)

    return method


def declared(model, labels):
    return model.n_components


def occupied(model, labels):
    return int((np.bincount(labels) >= 2).sum())


def bic_sweep(x, structures=("full",), most=25):
    fits = (
        GaussianMixture(k, covariance_type=structure, random_state=0).fit(x)
        for structure in structures
        for k in range(1, min(most, len(x) // 2) + 1)
    )
    return min(fits, key=lambda model: model.bic(x))


def variational(x, most=25):
    return BayesianGaussianMixture(n_components=min(most, len(x)), random_state=0).fit(x)


def has_mclust():
    command = ["Rscript", "-e", "library(mclust)"]
    if shutil.which("Rscript") and not subprocess.run(command, capture_output=True).returncode:
        return True
    print("mclust is skipped: install it with `apt-get install r-cran-mclust`.")
    return False


def mclust(x, new):
    """mclust's structures, ranked by BIC. Above 10 columns, five that take minutes are left out."""
    with tempfile.TemporaryDirectory() as folder:
        np.savetxt(Path(folder, "x"), x)
        np.savetxt(Path(folder, "new"), new)
        Path(folder, "fit.R").write_text(_MCLUST)
        printed = subprocess.check_output(["Rscript", "fit.R"], cwd=folder, text=True)
    k, seconds, held_out, *labels = map(float, printed.split())
    return Result(int(k), seconds, held_out, np.array(labels, dtype=int))
