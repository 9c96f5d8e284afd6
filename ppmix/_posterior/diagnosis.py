"""`Fit.diagnose`: whether the draws can be trusted, and what to do if not."""

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppmix._fitted.record import Fitted
from ppmix._posterior import sampling
from ppmix._posterior.chains import CHAIN_LENGTH, RHAT_LIMIT, run_chains
from ppmix._posterior.default import Plan, is_beyond_correction, plan
from ppmix._posterior.importance import Check, weighted_batches
from ppmix._posterior.response import standing_for
from ppmix._sweep import bodies
from ppmix._sweep.data_pass import DataPass
from ppmix._util.arguments import check_count
from ppmix._util.text import printable
from ppmix.data.rows import Rows

_OVERLAP_ROWS = 20_000
_HEAVY_OVERLAP = 0.1
_MANY_PARAMETERS = 100
_ROUGH_EFFICIENCY = 0.3


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Diagnosis:
    """What `Fit.diagnose` found. Print it.

    Attributes:
        posterior: the method whose draws were checked.
        ok: whether the fit converged and its draws passed.
        overlap: (K, K), with noise last: the share of component i's rows that j would claim.
        resampled: whether they are resampled by their importance weights.
        khat: the Pareto shape of those weights; 0 for exact draws. Where the default went on to
            NUTS, it is that of the approximation which failed.
        khat_limit: of a good k-hat: 0.7, or less for under 2,200 draws.
        efficiency: the share of the draws that those weights leave in effect.
        rhat, ess, divergences: of NUTS alone; the worst over the parameters.

    Example:
        >>> x = ppmix.datasets.faithful()
        >>> ppmix.fit(x, n_components=2).diagnose(x).ok
        True
    """

    posterior: str
    ok: bool
    verdict: str
    advice: tuple[str, ...]
    converged: bool
    overlap: np.ndarray
    resampled: bool = False
    khat: float | None = None
    khat_limit: float | None = None
    efficiency: float | None = None
    rhat: float | None = None
    ess: float | None = None
    divergences: int | None = None

    @property
    def max_overlap(self) -> float:
        return float((self.overlap - np.diag(self.overlap.diagonal())).max())

    def __repr__(self) -> str:
        how = self.posterior.replace("_", " ")
        lines = [f"draws: {how}, resampled" if self.resampled else f"draws: {how}"]
        if self.khat is not None:
            whose = "" if self.rhat is None else " of the approximation"
            lines += [f"k-hat{whose}: {self.khat:.2f} (good below {self.khat_limit:.2g})"]
            lines += [f"importance weights keep: {self.efficiency:.0%} of the draws"]
        if self.rhat is not None:
            lines += [f"R-hat: {self.rhat:.3f} (good below {RHAT_LIMIT})", f"ESS: {self.ess:.0f}"]
            lines += [f"divergences: {self.divergences}"]
        lines += [f"converged: {'yes' if self.converged else 'no'}"]
        lines += [f"largest overlap: {self.max_overlap:.1%}", "", textwrap.fill(self.verdict, 80)]
        steps = (textwrap.fill(f"- {step}", 80, subsequent_indent="  ") for step in self.advice)
        return "\n".join([*lines, *steps])


def diagnose(
    fit: Fitted,
    x: object,
    posterior: str,
    draws: int | None,
    seed: int | np.random.Generator | None,
    extras: Mapping[str, object],
) -> Diagnosis:
    sampling.method(fit, posterior)
    if draws is not None:
        check_count("draws", draws, least=100)
    rng = np.random.default_rng(seed)
    if posterior == "corrected" and is_beyond_correction(fit):
        raise ValueError(
            "These factor analysers have too many parameters for corrected draws. To check the "
            "guide's own, which can take minutes, use diagnose(x, posterior='mean_field')."
        )
    rows = sampling.fitted_rows(fit, x, **extras)
    how, is_resampled, check, chains = (
        plan(fit, rows) if posterior == "corrected" else Plan(posterior)
    )
    figures: dict[str, Any] = {}
    if how == "nuts":
        if chains is None or (draws or 0) > CHAIN_LENGTH:
            tuning = chains and chains.tuning._replace(most_gradients=np.inf)
            chains = run_chains(fit, rows, draws or CHAIN_LENGTH, rng, tuning)
        figures = {"rhat": chains.rhat, "ess": chains.ess, "divergences": chains.divergences}
        passed = chains.passes
    else:
        # By default, the check is the one that chose the draws.
        if check is None or draws is not None or seed != 0:
            check = Check.of(weighted_batches(fit, rows, how, draws, rng))
        passed = check.passes
    if check is not None:
        figures |= {"khat": check.khat, "khat_limit": check.limit, "efficiency": check.efficiency}
    overlap = _overlap(fit, rows)
    return Diagnosis(
        posterior=how,
        resampled=is_resampled,
        ok=passed and fit.converged,
        verdict=_verdict(how, passed, fit.converged, figures.get("efficiency", 1.0)),
        advice=tuple(_advice(fit, how, passed, overlap)),
        converged=fit.converged,
        overlap=overlap,
        **figures,
    )


def _overlap(fit: Fitted, rows: Rows) -> np.ndarray:
    """(K, K) sum r_i r_j / sum r_i, over the rows, where r is a responsibility."""
    guide = fit.posterior.guide
    sample = standing_for(rows, _OVERLAP_ROWS)
    chances = DataPass(sample, guide.observation).each_row(guide.components(), bodies.probabilities)
    shared = chances.T * sample.weights @ chances
    # A component with no rows to speak of has none to lose.
    return shared / np.maximum(shared.sum(1, keepdims=True), 0.5)


def _verdict(how: str, passed: bool, converged: bool, efficiency: float) -> str:
    if not converged:
        return "The fit did not converge, so do not rely on it or on its draws yet."
    if how == "nuts":
        if passed:
            return "The chains agree and mix well. Use their draws."
        return "The chains disagree, mix slowly or diverge. Do not rely on their draws yet."
    if passed and efficiency < _ROUGH_EFFICIENCY:
        return (
            "The draws cover the posterior around this fit, but match its shape only roughly. "
            "Confirm the intervals that matter with fit.to_arviz(x, posterior='nuts')."
        )
    if passed:
        return "The draws are close to the posterior around this fit. Use them."
    if how == "mean_field":
        return (
            "The mean-field draws are not close to the posterior: their intervals are too narrow."
        )
    return (
        "The draws miss part of the posterior. Take their intervals as rough, the tails above all."
    )


def _advice(fit: Fitted, how: str, passed: bool, overlap: np.ndarray) -> list[str]:
    steps = []
    k = fit.n_components
    if not fit.converged:
        steps.append("Fit again with init=fit and a larger max_iter.")
    if not passed and not is_beyond_correction(fit):
        remedies = {
            "mean_field": "Leave posterior= at its default, which corrects them.",
            "nuts": "Raise draws=, or try a smaller K or a stronger prior.",
        }
        steps.append(remedies.get(how, "For exact draws, use fit.to_arviz(x, posterior='nuts')."))
    if (
        not passed
        and how != "nuts"
        and (size := fit.declaration.guide.n_parameters(k)) > _MANY_PARAMETERS
    ):
        steps.append(
            f"k-hat judges all {size:,} parameters at once, and small errors in so many add up. "
            "Each one's own interval may still be right."
        )
    between = overlap[:k, :k] * (1 - np.eye(k))
    if between.max() > _HEAVY_OVERLAP:
        names = [printable(name) for name in fit.component_names]
        i, j = np.unravel_index(between.argmax(), between.shape)
        steps.append(
            f"Component {names[j]} could claim {between[i, j]:.0%} of the rows of {names[i]}. Use "
            "predict_proba in place of hard labels, and do not read the two as separate clusters."
        )
    if starved := np.flatnonzero(fit.counts < 0.5).tolist():
        steps.append(f"Components {starved} hold no rows, so their draws are the prior's. Lower K.")
    return steps
