"""Made-up rows to read a user's model on, when the real ones are never all in one array."""

from typing import Any

import jax
import numpy as np

from ppmix._reading.spelling import OwnModel, RowMixture
from ppmix._reading.tracing import Message, ModelFn, is_likelihood, probed, same_leaves
from ppmix._util.isolation import scoped
from ppmix.data.rows import Rows

# A plate of this size is taken for the rows', so it is no likely K or d.
_N_ROWS = 1009
_NO_ARRAYS = (
    "The rows are streamed or spread over processes, so the model is read on made-up ones. If it "
    "uses an array with a value for each row, pass that as covariates=, or load x with np.array(x)."
)


def on_stand_in(function: ModelFn, streamed: Rows, is_vector: bool, k: int) -> OwnModel:
    """The model on rows that it takes as it would the real ones. Refuses a prior made from them."""
    rng = np.random.default_rng(0)
    real = streamed.sample(_N_ROWS // 2, rng).x
    cells = np.nan_to_num(real)
    noise = rng.standard_normal((_N_ROWS, real.shape[1]))
    # Unlike the real rows in number, place and spread, to either side of any clip or maximum.
    scale = np.abs(cells).max(0)
    scale[scale == 0] = 1
    far = 100 * scale * (6 + noise)
    near = 1e-3 * scale * noise[:11]
    is_whole = (cells == cells.round()).all(0)  # a model may cast these columns to integers
    rows = [np.where(is_whole, far.round(), far), real, np.where(is_whole, near.round(), near)]
    try:
        models = [OwnModel(function, x[:, 0] if is_vector else x, {}, k) for x in rows]
    except (TypeError, ValueError) as error:
        error.add_note(_NO_ARRAYS)
        raise
    first, *others = (_numbers(model, models[1].x, model.written_k or k) for model in models)
    for other in others:
        for name in first | other:
            if not same_leaves(first.get(name, []), other.get(name, [])):
                raise ValueError(
                    f"Site {name!r} is computed from x, but the rows are streamed or spread over "
                    "processes, so the model never sees all of them. Compute those numbers before "
                    "the fit and write them into the model, or load the rows with np.array(x)."
                )
    return models[0]


def _numbers(model: OwnModel, real: np.ndarray, k: int) -> dict[str, list[Any]]:
    """Every number in each site of the model, the observed rows aside."""
    if model.own:
        raise ValueError(_NO_ARRAYS)
    with scoped():
        sites = probed(model, model.x, k, 0, {})
        return {name: jax.tree.leaves(_parts(site, real)) for name, site in sites.items()}


def _parts(site: Message, real: np.ndarray) -> object:
    if site["type"] == "param":
        return site["value"], site["kwargs"].get("constraint")
    if site["type"] != "sample":
        return None
    if not is_likelihood(site):
        return site["fn"], site["value"], site["scale"]
    if isinstance(site["fn"], RowMixture):
        return jax.jit(site["fn"].component_log_probs)(real)  # its numbers are in its program
    return site["fn"]
