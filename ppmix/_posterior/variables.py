"""Draws under the names that a user knows: those of `Fit`, and the model's own sites."""

import numpy as np

from ppmix._fitted.record import Fitted
from ppmix._posterior.compiled import Data
from ppmix._posterior.draws import AnyDraws, Draws, Sites
from ppmix._posterior.response import standing_for
from ppmix._posterior.sampling import compiled
from ppmix._util import blocks
from ppmix.data.rows import Rows
from ppmix.guides import GammaTails, Guide, NormalWishart, StickBreaking
from ppmix.models import Model

# Over which weights that vary by row are averaged.
_AVERAGED_ROWS = 2000


def fitted_variables(fit: Fitted, draws: AnyDraws, rows: Rows) -> dict[str, np.ndarray]:
    """As `Fit` names and shapes them, and as far as the components have them."""
    k = fit.n_components
    columns = fit.density.columns
    if isinstance(draws, Draws):
        found = {"weights": draws.weights, "means": draws.means, "precisions": draws.precisions}
        found |= {} if draws.df is None else {"df": draws.df}
    else:
        # Without rows, a built-in model gives the mixture of a row whose extras are unknown.
        is_built_in = isinstance(fit.declaration.function, Model)
        data = None if is_built_in else Data.of(standing_for(rows, _AVERAGED_ROWS))
        with compiled(fit) as model:
            found = model.moments(draws.sites, data)
    if "precisions" in found:
        matrices = blocks.dense(blocks.inverse(np.concatenate(found["precisions"])))
        found["covariances"] = matrices.reshape(draws.size, k, *matrices.shape[1:])
    named = {"weights": found["weights"][:, :k]}
    if "means" in found:
        named["means"] = columns.widen(found["means"])
    if "covariances" in found:
        named["covariances"] = columns.widen_covariances(found["covariances"])
    if "df" in found:
        named["df"] = found["df"]
    if found["weights"].shape[1] > k:
        named["noise_weight"] = found["weights"][:, k]
    return named


def latent_sites(guide: Guide, draws: AnyDraws) -> Sites:
    """The draws of every latent site. A conjugate guide's are read off its parameters."""
    if draws.sites or not isinstance(draws, Draws):
        return draws.sites
    sites = {}
    for factor in guide.factors:
        if isinstance(factor, NormalWishart):
            shared = (slice(1 if axis in factor.pooled else None) for axis in (0, 1))
            free = np.concatenate(draws.precisions[:, *shared])
            values = [blocks.inverse(free) if factor.inverted else free, draws.means]
        elif isinstance(factor, StickBreaking):
            left = np.cumsum(draws.weights[:, ::-1], 1)[:, ::-1]
            values = [(draws.weights / np.maximum(left, 1e-300))[:, :-1]]
        else:
            values = [draws.df if isinstance(factor, GammaTails) else draws.weights]
        for site, drawn in zip(factor.sites, values):
            sites[site.name] = drawn.reshape(draws.size, *site.shape)
    return sites
