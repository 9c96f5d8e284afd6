"""Minimum message length (Wallace and Freeman), with the complete-data Fisher information."""

from dataclasses import dataclass

import numpy as np

from ppmix.families.abilities import Fisher, required
from ppmix.guides import Dirichlet, Guide, Tilt
from ppmix.objectives.base import Objective, State, Sweep, ascend, bic, half_log_rows

# Under a proper prior, a component with more rows than this is left for the score to judge.
_ENOUGH_ROWS = 10
# A component that falls below this share of the rows that it is charged for is charged anew.
_SHRUNK = 2 / 3


@dataclass(frozen=True)
class MML(Objective):
    """EM on ln likelihood + ln prior - (1/2) ln|Fisher information|.

    A block without a prior has no Fisher term either. K is ranked by the objective where every
    block has a prior, and by BIC otherwise. Jeffreys' joint prior would cancel the Fisher term, so
    it is taken block by block, which gives the algorithm of Figueiredo and Jain.

    The Fisher term takes half a row from a component's weight for each of its rho parameters, as
    if the rows alone had to determine them. Where a prior does that instead, a component of n < rho
    rows is spared: it gives up n / 2, and its score counts the prior's information with the rows'.
    That n is its count as the ascent begins, or after it has shrunk by a third.
    """

    extrapolates = True
    needs = (Fisher,)
    takes_groups = False

    def step(self, state: State, sweep: Sweep) -> State:
        k, guide = state.n_components, state.guide
        n_classes = len(sweep.labelled)
        spared = _spared(guide, state.stats.count, n_classes)
        is_new_objective = False
        if state.memo is not None:
            # Held through the ascent, so that one objective rises, unless a weight would starve.
            charged = np.where(state.memo > 0, state.memo, _rho(guide, k))
            has_shrunk = (spared > 0) & (spared < _SHRUNK * charged)
            spared = np.where(has_shrunk, spared, state.memo)
            is_new_objective = bool(has_shrunk.any())
        tilt = _tilt(guide, k)
        power = tilt.log_weight[:k]  # a view
        power[spared > 0] = -spared[spared > 0] / 2
        # A class is known to exist, so its parameters may cost it at most half its labelled rows.
        least = 1 - _concentration(guide) - sweep.labelled / 2
        power[:n_classes] = np.maximum(power[:n_classes], least)

        def fisher(guide: Guide) -> float:
            """-(1/2) ln|F|, and the change from the sites' coordinates to those of F."""
            at = guide.components()
            term = -sum(factor.log_jacobian() for factor in guide.factors)
            if not guide.factor("weights").is_flat:
                term += power @ at.log_weight + (at.log_noise or 0) / 2 - k * half_log_rows(state)
            if not guide.factor("components").is_flat:
                term += tilt.log_det * at.log_det.sum()
                term -= guide.n_parameters(k) * half_log_rows(state)
            return term

        stepped = ascend(state, guide.mode(state.stats, tilt), sweep, fisher)
        return stepped._replace(memo=spared, pending=is_new_objective)

    def min_count(self, guide: Guide, k: int) -> float:
        charged = 1 - _concentration(guide) - _tilt(guide, k).log_weight[0]
        if guide.factor("components").is_proper:
            charged = min(charged, _ENOUGH_ROWS)
        return max(guide.min_count, 1.0, charged)

    def score(self, state: State, sweep: Sweep, n_classes: int) -> float:
        """The objective, with another Fisher term for two kinds of weight w.

        With s = (n + the prior's rows) / N, a spared component has (1 - rho) / 2 ln s. One whose w
        is below 1 / N has that plus ln(w / s), or else a vanishing w would shorten the message.
        """
        guide, k = state.guide, state.n_components
        if not all(factor.is_coded for factor in guide.factors):
            return bic(state, state.stats.value)
        spared = state.memo
        log_total = 2 * half_log_rows(state)
        log_weight = state.stats.at.log_weight
        log_share = np.log(np.maximum(state.stats.count + guide.prior_rows, 1)) - log_total
        power = _tilt(guide, k).log_weight[:k]
        if_spared = power * log_share + spared / 2 * log_weight
        otherwise = np.where(log_weight < -log_total, (1 - power) * (log_weight - log_share), 0)
        score = state.value + np.where(spared > 0, if_spared, otherwise).sum()
        score -= guide.n_learned * log_total / 2
        if guide.factor("components").is_proper:
            return score
        # No prior charges for a thin shape, and some few rows always have one. So a small
        # component pays for its parameters as an average one does.
        smallness = np.minimum(log_weight + np.log(k), 0).sum()
        return score + smallness * _rho(guide, k) / 2

    def notes(self, state: State) -> list[str]:
        least = self.min_count(state.guide, state.n_components)
        if state.stats.total / (state.n_components + 1) > 2 * least:
            return []
        return [
            f"MML cannot keep small clusters here: each needs more than {least:.0f} of the "
            f"{state.stats.total:.0f} rows. Use objective='vb', or covariance='diag'."
        ]


def _rho(guide: Guide, k: int) -> int:
    """The number of parameters that each of k components has to itself."""
    return guide.n_parameters(k + 1) - guide.n_parameters(k)


def _spared(guide: Guide, count: np.ndarray, n_classes: int) -> np.ndarray:
    """(K,) the rows of each cluster that has fewer than its parameters and a prior, or else 0."""
    is_few = (count > _ENOUGH_ROWS) & (count < _rho(guide, len(count)))
    is_few[:n_classes] = False  # a class has a limit of its own
    return np.where(is_few & guide.factor("components").is_proper, count, 0)


def _concentration(guide: Guide) -> float:
    weights = guide.factor("weights")
    return float(weights.concentration.min()) if isinstance(weights, Dirichlet) else 1.0


def _tilt(guide: Guide, k: int) -> Tilt:
    """|F| = prod_k w_k^(rho - 1) |T_k|, times |T|^-(b + 1) for each free block T of size b."""
    rho = 0 if guide.factor("components").is_flat else _rho(guide, k)
    power = np.full(k, (1 - rho) / 2)
    weights = guide.factor("weights")
    # Jeffreys' joint prior has a w^(rho / 2) that his prior block by block lacks.
    if isinstance(weights, Dirichlet) and weights.is_jeffreys(rho):
        power -= rho / 2
    if guide.observation.noise is not None:
        power = np.append(power, 0.5)
    return Tilt(power, required(guide.observation, Fisher, "MML").log_det_power(k))
