"""Draws under the names that a user knows: those of `Fit`, and the model's own sites."""

import numpy as np

from ppmix._fitted.record import Fitted
from ppmix._posterior.charts.normal_wishart import sites_of_ellipsoids
from ppmix._posterior.charts.weights import sites_of_weights
from ppmix._posterior.compiled import Data
from ppmix._posterior.draws import AnyDraws, Draws, SiteDraws, Sites
from ppmix._posterior.moments import Moments
from ppmix._posterior.sampling import compiled
from ppmix._posterior.strata import by_component
from ppmix._reading.angles import nearest
from ppmix._util import blocks
from ppmix.data.kinds import Kinds
from ppmix.data.rows import Rows
from ppmix.families.covariances import Covariances
from ppmix.families.product import moments as products
from ppmix.guides import Guide

# Over which moments that vary by row are pooled.
_POOLED_ROWS = 2000


def fitted_variables(fit: Fitted, draws: AnyDraws, rows: Rows) -> dict[str, np.ndarray]:
    """As `Fit` names and shapes them, and as far as the components have them."""
    k = fit.n_components
    columns = fit.density.columns
    found = _of_ellipsoids(draws) if isinstance(draws, Draws) else _of_sites(fit, draws, rows)
    named = {"weights": found["weights"][:, :k]}
    if "means" in found:
        named["means"] = columns.widen(found["means"])[..., columns.measured]
    if "covariances" in found:
        matrices = columns.measured_covariances(np.concatenate(found["covariances"]))
        named["covariances"] = matrices.reshape(draws.size, k, *matrices.shape[1:])
    if "df" in found:
        named["df"] = found["df"]
    if found["weights"].shape[1] > k:
        named["noise_weight"] = found["weights"][:, k]
    return named


def _of_ellipsoids(draws: Draws) -> Moments:
    matrices = blocks.dense(blocks.inverse(np.concatenate(draws.precisions)))
    covariances = matrices.reshape(*draws.means.shape, -1)
    found = {"weights": draws.weights, "means": draws.means, "covariances": covariances}
    return found if draws.df is None else found | {"df": draws.df}


def _of_sites(fit: Fitted, draws: SiteDraws, rows: Rows) -> Moments:
    guide = fit.posterior.guide
    with compiled(fit) as model:
        found = model.moments(draws.sites, Data.of(by_component(rows, guide, _POOLED_ROWS)))
    if (kinds := guide.observation.kinds) is not None:
        return found | _of_all_kinds(kinds, found, draws.size, fit.n_components)
    if "means" in found and getattr(guide.observation, "is_circular", False):
        found["means"] = nearest(found["means"], guide.observation.locations(guide.components())[0])
    # A heavy-tailed component may have no moments.
    return {name: v for name, v in found.items() if name == "weights" or np.isfinite(v).all()}


def _of_all_kinds(kinds: Kinds, found: Moments, n: int, k: int) -> Moments:
    """The means and covariances of every column, with the n draws as n x K components."""
    m = len(kinds.numeric)
    terms = {
        name: np.concatenate(found[name]) for name in found.keys() & {"probabilities", "rates"}
    }
    means = found["means"].reshape(n * k, m) if m else np.zeros((n * k, 0))
    matrices = found["covariances"].reshape(n * k, 1, m, m) if m else np.zeros((n * k, 0, 1, 1))
    covariances = products.covariances(kinds, terms, means, Covariances(matrices)).dense()
    means = products.marginals(kinds, terms, means, blocks.diagonal(matrices))[0].reshape(n, k, -1)
    return {"means": means, "covariances": covariances.reshape(*means.shape, -1)}


def unwrapped(fit: Fitted, draws: AnyDraws, sites: Sites) -> Sites:
    """These sites of the draws, with each angle within half a turn of the fitted one."""
    if isinstance(draws, Draws):
        return sites
    with compiled(fit) as model:
        return model.unwrapped(sites)


def latent_sites(guide: Guide, draws: AnyDraws) -> Sites:
    """The draws of every latent site. A conjugate guide's are read off its parameters."""
    if draws.sites or not isinstance(draws, Draws):
        return draws.sites
    of_weights = sites_of_weights(guide.factor("weights"), draws.weights)
    return of_weights | sites_of_ellipsoids(guide, draws.means, draws.precisions, draws.df)
