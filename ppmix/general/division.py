"""Divide a model between the closed forms that hold and the general route."""

from functools import cache, partial

import numpy as np
import numpyro.distributions as dist

from ppmix.distributions import Wishart
from ppmix.engine.tracing import ModelFn, Run
from ppmix.general.factor import General
from ppmix.general.program import Program
from ppmix.general.sites import Dependencies, dependencies, traceable
from ppmix.guides import Factor
from ppmix.guides.trace import Latent

_WISHARTS = (Wishart, dist.Wishart, dist.InverseWishart, dist.WishartCholesky)


def with_general(recognised: list[Factor], model: ModelFn, x: np.ndarray, run: Run) -> list[Factor]:
    """The recognised factors that nothing else is tied to, and one `General` for the rest."""
    k = len(run.trace.means)
    model = traceable(model, x, k, run)
    made_from = dependencies(model, x, k, run)
    kept = [factor for factor in recognised if _stands_alone(factor, made_from)]
    names = {*run.values, *run.others} - {name for factor in kept for name in factor.names}
    roles = tuple(role for role in run.roles if not any(role in f.roles for f in kept))
    latents = [latent for latent in run.trace.latents if latent.site.name in names]
    for latent in latents:
        _check_arguments(latent)
    flat = {one.site.name for one in latents if isinstance(one.prior, dist.ImproperUniform)}
    # Nobody knows what a prior integrates to once a factor has bent it.
    bent = any(made_from.sites[name] - set(run.params) for name in run.others)
    has_flat_components = "components" in roles and flat & made_from.roles["components"]
    general = General(
        roles=roles,
        sites=tuple(site for name, site in run.sites.items() if name in names - set(run.params)),
        reason=", ".join(sorted(names)) or "fixed",
        proper=not (flat or bent),
        fewest_rows=run.observation.block_size + 1.0 if has_flat_components else 0.5,
        program=cache(partial(Program, model, x, run, names, roles)),
    )
    return [*kept, general]


def _stands_alone(factor: Factor, made_from: Dependencies) -> bool:
    """Whether its terms are made from its own sites alone, and no other term is."""
    own = factor.names
    terms = [(name in own, parents) for name, parents in made_from.sites.items()]
    terms += [(role in factor.roles, parents) for role, parents in made_from.roles.items()]
    return all(parents <= own if is_own else not parents & own for is_own, parents in terms)


def _check_arguments(latent: Latent) -> None:
    """On NumPy. An invalid prior often has a finite log density all the same."""
    prior, site = latent.prior, latent.site
    if isinstance(prior, _WISHARTS) and not np.min(prior.concentration) > site.shape[-1] - 1:
        raise ValueError(
            f"The concentration at site {site.name!r} must be above {site.shape[-1] - 1}."
        )
    for name, constraint in prior.arg_constraints.items():
        value = vars(prior).get(name)
        wants_positive = constraint is dist.constraints.positive or name == "concentration"
        if value is not None and wants_positive and not np.min(np.asarray(value), initial=1) > 0:
            raise ValueError(f"The {name} at site {site.name!r} must be positive.")
