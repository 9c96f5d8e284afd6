"""Each algorithm of Shi, Tu and Xu (2011) as model x objective, and scikit-learn's beside them."""

import warnings
from functools import partial

from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import BayesianGaussianMixture, GaussianMixture

import ppmix
from ppmix.models import dirichlet, dnw, flat, jeffreys
from ppmix.objectives import DirichletBYY, LaplaceVB, MinibatchBYY, PredictiveBYY

# The columns of the paper's Figures 2 and 4, as functions of the number of columns.
PRIORS = {
    "none": lambda d: flat(),
    "Jeffreys weights": lambda d: jeffreys(weights_only=True),
    "Dirichlet fixed": lambda d: dirichlet(0.25),
    "Dirichlet learned": lambda d: dirichlet(0.25),
    "Jeffreys": lambda d: jeffreys(),
    "DNW fixed": lambda d: dnw(0.25, mean_precision=1, dof=d + 1, scatter=1),
    "DNW free means": lambda d: dnw(0.25, mean="free"),
    "DNW shared mean": lambda d: dnw(0.25, mean="shared"),
}
METHODS = ("MAP", "VB", "MML", "BYY")

# Cells whose objective is not the method's default, and cells that the paper does not have.
OBJECTIVES = {
    ("VB", "Jeffreys weights"): LaplaceVB(),
    ("VB", "Jeffreys"): LaplaceVB(),
    ("BYY", "Dirichlet fixed"): DirichletBYY(),
    ("BYY", "Dirichlet learned"): DirichletBYY(learn=True),
    ("BYY", "DNW free means"): PredictiveBYY(),
    ("VB, conjugate", "Jeffreys"): "vb",
    ("BYY, point weights", "DNW free means"): "byy",
    **{("BYY, minibatches", p): MinibatchBYY() for p in ("none", "Jeffreys", "DNW shared mean")},
}

# Cells that are another one, at least in the limit.
SAME = {
    ("VB", "none"): ("MAP", "none"),
    ("MML", "none"): ("MAP", "none"),
    ("MML", "Jeffreys weights"): ("MAP", "none"),
    ("MAP", "Dirichlet learned"): ("MAP", "Jeffreys weights"),
    ("VB", "Dirichlet learned"): ("MAP", "none"),
    ("MML", "Dirichlet learned"): ("MAP", "none"),
}
_GRID = [(method, prior) for prior in PRIORS for method in METHODS]
CELLS = [cell for cell in dict.fromkeys([*_GRID, *OBJECTIVES]) if cell not in SAME]
PEERS = {"prune": ("scikit-learn VB", "its own"), "moves": ("scikit-learn BIC", "none")}


def by_ppmix(cell, search, x, first_k, seed):
    """The K that a cell finds. Pruning starts from `first_k`; the moves choose their own start."""
    method, prior = cell
    with warnings.catch_warnings(action="ignore", category=ppmix.ConvergenceWarning):
        return ppmix.fit(
            x,
            PRIORS[prior](x.shape[1]),
            OBJECTIVES.get(cell, method),
            search=search,
            max_components=first_k if search == "prune" else None,
            seed=seed,
            progress=False,
        ).n_components


def by_sklearn_vb(x, first_k, seed):
    """The number of its components that hold two rows or more."""
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        mixture = BayesianGaussianMixture(n_components=first_k, random_state=seed).fit(x)
    return int((mixture.predict_proba(x).sum(0) >= 2).sum())


def by_sklearn_bic(x, first_k, seed):
    """With full covariances, and K raised until four in a row are no better."""
    scores = {}
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        for k in range(1, first_k + 1):
            scores[k] = GaussianMixture(k, random_state=seed).fit(x).bic(x)
            if k - min(scores, key=scores.get) == 4:
                break
    return min(scores, key=scores.get)


def finders(search):
    """(method, prior) -> find(x, first_k, seed), with the peer that searches in the same way."""
    # Minibatches are here for the pruning that their noise does.
    cells = [cell for cell in CELLS if search == "prune" or cell[0] != "BYY, minibatches"]
    ours = {cell: partial(by_ppmix, cell, search) for cell in cells}
    return ours | {PEERS[search]: by_sklearn_vb if search == "prune" else by_sklearn_bic}
