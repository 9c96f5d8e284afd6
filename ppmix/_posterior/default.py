"""The default draws: an approximation where k-hat bears it out, and NUTS where it does not."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ppmix._fitted.record import Fitted
from ppmix._posterior import sampling
from ppmix._posterior.chains import CHAIN_LENGTH, CHAINS, Chains, run_chains, unasked_chains, work
from ppmix._posterior.draws import AnyDraws
from ppmix._posterior.importance import Check, weighted_batches, weighted_draws
from ppmix._posterior.joint import MOST_PARAMETERS
from ppmix._posterior.pareto import smoothed
from ppmix.data.rows import Rows
from ppmix.families.low_rank.records import FACTOR_STRUCTURES

# The `work` at which the check takes some tens of seconds.
_MOST_CHECKED = 3 * 10**6
# With weights this even, draws are taken as they are. Linear response has the skew of a small
# sample, and the normal of Laplace does not.
_EVEN_EFFICIENCY = {"linear_response": 0.6, "laplace": 0.95}
# Resampling takes one in this many draws. Below the efficiency, too many would be copies.
_POOL = 4
_LEAST_EFFICIENCY = 0.3
_LARGEST_POOL = 40_000
# A component with fewer rows has a skewed posterior.
_FEWEST_NORMAL = 30


class Plan(NamedTuple):
    """How a fit's default draws are made. It does not depend on their number or their seed."""

    method: str
    is_resampled: bool = False  # by their importance weights
    check: Check | None = None  # of the approximation; None where the rows are too many
    chains: Chains | None = None


class Drawn(NamedTuple):
    draws: AnyDraws
    plan: Plan
    stats: dict[str, np.ndarray]  # (draws,) of NUTS; otherwise empty
    caution: str | None  # why the draws may be wrong


_plans: WeakKeyDictionary[Fitted, dict[bool, Plan]] = WeakKeyDictionary()


def plan(fit: Fitted, rows: Rows) -> Plan:
    """`rows` are the fitted ones, or a sample that stands for them."""
    known = _plans.setdefault(fit, {})
    if (is_whole := sampling.is_whole(fit, rows)) not in known:
        known[is_whole] = _checked(fit, rows, is_whole)
    return known[is_whole]


def default_draws(fit: Fitted, rows: Rows, n: int, rng: np.random.Generator) -> Drawn:
    """n draws, as one chain. Those of NUTS are taken evenly from all of its chains."""
    chosen = plan(fit, rows)
    if chosen.chains is not None:
        return _thinned(fit, rows, chosen, n, rng)
    if chosen.is_resampled:
        return Drawn(_resampled(fit, rows, chosen.method, n, rng), chosen, {}, None)
    draws = sampling.independent_draws(fit, rows, chosen.method, n, rng)
    return Drawn(draws, chosen, {}, _caution(fit, chosen))


def _caution(fit: Fitted, chosen: Plan) -> str | None:
    """Of an approximation that is taken as it is."""
    if chosen.method == "mean_field":
        return (
            "The draws are the mean-field guide's, and may be too narrow: factor analysers with "
            f"over {MOST_PARAMETERS:,} parameters cannot be corrected."
        )
    check = chosen.check
    if check is not None and not check.passes:
        reason = f"k-hat is {check.khat:.2f}, above {check.limit:.2g}"
    elif check is None and chosen.method == "laplace" and fit.counts.min() < _FEWEST_NORMAL:
        reason = f"component {fit.counts.argmin()} has too few rows for a normal"
    else:
        return None
    if not fit.declaration.guide.is_proper:
        return f"The draws are approximate: {reason}. Exact ones need a proper prior."
    return (
        f"The draws are approximate: {reason}, and NUTS is not run unasked on this fit. "
        "For exact draws, use fit.to_arviz(x, posterior='nuts')."
    )


def _checked(fit: Fitted, rows: Rows, is_whole: bool) -> Plan:
    if is_beyond_correction(fit):
        return Plan("mean_field")
    how = sampling.method(fit, "corrected")
    if not is_whole or work(fit, rows) > _MOST_CHECKED:
        return Plan(how)
    check = Check.of(weighted_batches(fit, rows, how, None, np.random.default_rng(0)))
    if check.passes and check.efficiency > _EVEN_EFFICIENCY[how]:
        return Plan(how, False, check)
    if check.passes and check.efficiency > _LEAST_EFFICIENCY:
        return Plan(how, True, check)
    if _suits_nuts(fit) and (chains := unasked_chains(fit, rows, np.random.default_rng(0))):
        return Plan("nuts", False, check, chains)
    return Plan(how, False, check)


def has_factors(fit: Fitted) -> bool:
    """Whether the components are factor analysers, whose loadings can turn along a thin ridge."""
    return fit.declaration.guide.observation.structure_name in FACTOR_STRUCTURES


def is_beyond_correction(fit: Fitted) -> bool:
    """Whether only the guide can give draws: analysers have no linear response."""
    has_spread = not fit.declaration.guide.is_point
    return has_factors(fit) and has_spread and sampling.n_entries(fit) > MOST_PARAMETERS


def _suits_nuts(fit: Fitted) -> bool:
    # Under an improper prior the posterior is improper too, and a chain would leave the fit.
    if has_factors(fit) or not fit.declaration.guide.is_proper:
        return False
    try:
        with sampling.compiled(fit) as model:
            return len(model.start) <= MOST_PARAMETERS
    except ValueError:
        return False  # a loaded fit may lack its model, and a conjugate one may be in NumPy


def _resampled(fit: Fitted, rows: Rows, how: str, n: int, rng: np.random.Generator) -> AnyDraws:
    """Systematic resampling from a larger pool, by Pareto-smoothed weights."""
    size = max(_POOL * n, CHAINS * CHAIN_LENGTH)
    size = max(min(size, _LARGEST_POOL, sampling.most_draws(fit)), n)
    pool, log_weights = weighted_draws(fit, rows, how, size, rng)
    running = np.cumsum(np.exp(smoothed(log_weights)[0]))
    index = np.searchsorted(running, (np.arange(n) + rng.random()) / n * running[-1])
    return pool.take(rng.permutation(index))._replace(log_ratio=None)


def _thinned(fit: Fitted, rows: Rows, chosen: Plan, n: int, rng: np.random.Generator) -> Drawn:
    """From the plan's own chains, unless so many are wanted that the seed would hardly matter."""
    chains = chosen.chains
    assert chains is not None
    if 2 * n > chains.draws.size:
        tuning = chains.tuning._replace(most_gradients=np.inf)
        chains = run_chains(fit, rows, max(CHAIN_LENGTH, -(-n // CHAINS)), rng, tuning)
    index = ((np.arange(n) + rng.random(n)) * (chains.draws.size / n)).astype(int)
    kept = {name: values.ravel()[index] for name, values in chains.stats.items()}
    return Drawn(chains.draws.take(index), chosen, kept, chains.caution)
