"""Minimum message length (Wallace and Freeman), with the complete-data Fisher information."""

from dataclasses import dataclass

import numpy as np

from ppmix.families.abilities import Fisher, required
from ppmix.guides import Dirichlet, Guide, Tilt
from ppmix.objectives.base import Objective, State, Sweep, ascend, bic, half_log_rows

# Under a proper prior, a component with more rows than this is left for the score to judge.
_ENOUGH_ROWS = 10


@dataclass(frozen=True)
class MML(Objective):
    """EM on ln likelihood + ln prior - (1/2) ln|Fisher information|.

    A block without a prior has no Fisher term either. K is ranked by the objective where every
    block has a prior, and by BIC otherwise. Jeffreys' joint prior would cancel the Fisher term, so
    it is taken block by block, which gives the algorithm of Figueiredo and Jain.

    The Fisher term takes half a row from a component's weight for each of its rho parameters, as
    if the rows alone had to determine them. Where a prior does that instead, a component of n < rho
    rows gives up n / 2, and its score counts the information of the prior with that of the rows.
    """

    extrapolates = True
    needs = (Fisher,)

    def step(self, state: State, sweep: Sweep) -> State:
        k, guide = state.n_components, state.guide
        tilt, labelled = _tilt(guide, k), sweep.labelled
        # A class is known to exist, so its parameters may cost it at most half its labelled rows.
        of_classes = tilt.log_weight[: len(labelled)]
        np.maximum(of_classes, 1 - _concentration(guide) - labelled / 2, out=of_classes)
        # Decided as the ascent begins, so that one objective rises throughout.
        spared = _spared(guide, state.stats.count) if state.memo is None else state.memo
        tilt.log_weight[:k] = np.where(spared > 0, -spared / 2, tilt.log_weight[:k])
        n_coded = k * (not guide.factor("weights").is_flat)
        n_coded += guide.n_parameters(k) * (not guide.factor("components").is_flat)
        precision_cost = n_coded * half_log_rows(state)

        def fisher(guide: Guide) -> float:
            at = guide.components()
            term = -sum(factor.log_jacobian() for factor in guide.factors) - precision_cost
            if not guide.factor("weights").is_flat:
                term += tilt.log_weight[:k] @ at.log_weight + (at.log_noise or 0) / 2
            if not guide.factor("components").is_flat:
                term += tilt.log_det * at.log_det.sum()
            return term

        return ascend(state, guide.mode(state.stats, tilt), sweep, fisher)._replace(memo=spared)

    def min_count(self, guide: Guide, k: int) -> float:
        charged = 1 - _concentration(guide) - _tilt(guide, k).log_weight[0]
        if guide.factor("components").is_proper:
            charged = min(charged, _ENOUGH_ROWS)
        return max(guide.min_count, 1.0, charged)

    def score(self, state: State, sweep: Sweep, n_classes: int) -> float:
        guide = state.guide
        # A flat prior on the means leaves the unit of length in the message.
        flat_means = getattr(guide.factor("components"), "mean_precision", 0) is None
        if flat_means or not all(factor.is_coded for factor in guide.factors):
            return bic(state, state.stats.value)
        k, price, log_weight = state.n_components, half_log_rows(state), state.stats.at.log_weight
        power, spared = _tilt(guide, k).log_weight[:k], state.memo
        log_share = np.log(np.maximum(state.stats.count + guide.prior_rows, 1)) - 2 * price
        # At a fixed K, a weight that is driven to zero would seem to shorten the message.
        vanishing = np.where(log_weight < -2 * price, log_weight - log_share, 0)
        owed = np.where(
            spared > 0, power * log_share + spared / 2 * log_weight, (1 - power) * vanishing
        )
        score = state.value + owed.sum() - guide.n_learned * price
        if guide.factor("components").is_proper:
            return score
        # No prior charges for a thin shape, and some few rows always have one. So a small
        # component pays for its parameters as an average one does.
        smallness = np.minimum(state.stats.at.log_weight + np.log(k), 0).sum()
        return score + smallness * (guide.n_parameters(k + 1) - guide.n_parameters(k)) / 2

    def notes(self, state: State) -> list[str]:
        least = self.min_count(state.guide, state.n_components)
        if state.stats.total / (state.n_components + 1) > 2 * least:
            return []
        return [
            f"MML cannot keep small clusters here: each needs more than {least:.0f} of the "
            f"{state.stats.total:.0f} rows. Use objective='vb', or covariance='diag'."
        ]


def _spared(guide: Guide, count: np.ndarray) -> np.ndarray:
    """(K,) the rows of each component that has fewer than its parameters and a prior, or else 0."""
    k = len(count)
    is_few = (count > _ENOUGH_ROWS) & (count < guide.n_parameters(k + 1) - guide.n_parameters(k))
    return np.where(is_few & guide.factor("components").is_proper, count, 0)


def _concentration(guide: Guide) -> float:
    weights = guide.factor("weights")
    return float(weights.concentration.min()) if isinstance(weights, Dirichlet) else 1.0


def _tilt(guide: Guide, k: int) -> Tilt:
    """|F| = prod_k w_k^(own - 1) |T_k|, times |T|^-(b + 1) for each free block T of size b."""
    seen = guide.observation
    own = guide.n_parameters(k + 1) - guide.n_parameters(k)
    own *= not guide.factor("components").is_flat
    weights = guide.factor("weights")
    coupling = 0  # the power of each weight that Jeffreys' prior owes to the components, twice
    if isinstance(weights, Dirichlet) and not weights.normalised:
        coupling = own * bool((weights.concentration == (own + 1) / 2).all())
    log_weight = np.r_[np.full(k, (1 - own - coupling) / 2), [0.5] * (seen.noise is not None)]
    return Tilt(log_weight, required(seen, Fisher, "MML").log_det_power(k))
