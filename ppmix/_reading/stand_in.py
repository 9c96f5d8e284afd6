"""Made-up rows to read a user's model on, when the real ones are never all in one array."""

from typing import Any

import jax
import numpy as np

from ppmix._reading.tracing import Message, ModelFn, is_likelihood, run_model, same_leaves
from ppmix.data.summary import Summary

# A plate of this size is taken for the rows', so it is no likely K or d.
_N_ROWS = 1009


def stand_in(
    model: ModelFn, summary: Summary, real: np.ndarray, is_vector: bool, fixed_k: int | None
) -> np.ndarray:
    """Rows that the model takes as it would the real ones. Refuses a prior that depends on them."""
    noise = np.random.default_rng(0).standard_normal((_N_ROWS, real.shape[1]))
    # Unlike the real rows in number, place and spread, to either side of any clip or maximum.
    scale = np.sqrt(summary.spread) + summary.high - summary.low
    rows = [summary.high + 100 * scale * (5 + noise), real, 1e-3 * noise[:7] * scale]
    rows = [x[:, 0] if is_vector else x for x in rows]
    first, *others = (_numbers(model, x, fixed_k or 2) for x in rows)
    for other in others:
        for name in first | other:
            if not same_leaves(first.get(name, []), other.get(name, [])):
                raise ValueError(
                    f"Site {name!r} is computed from x, but the rows are streamed or spread over "
                    "processes, so the model never sees all of them. Compute those numbers before "
                    "the fit and write them into the model, or load the rows with np.array(x)."
                )
    rows[0].flags.writeable = False
    return rows[0]


def _numbers(model: ModelFn, x: np.ndarray, k: int) -> dict[str, list[Any]]:
    """Every number in each site of the model, the observed rows aside."""
    sites = run_model(model, x, k, probe=0).messages
    return {name: jax.tree.leaves(_parts(site)) for name, site in sites.items()}


def _parts(site: Message) -> object:
    if site["type"] == "param":
        return site["value"], site["kwargs"].get("constraint")
    if site["type"] == "sample":
        return site["fn"] if is_likelihood(site) else (site["fn"], site["value"], site["scale"])
    return None
