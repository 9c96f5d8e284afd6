"""Divide a model between the closed forms that hold and the general route."""

from functools import cache, partial

import numpy as np
import numpyro.distributions as dist

from ppmix._reading.general.factor import General
from ppmix._reading.general.program import Program
from ppmix._reading.general.sites import Dependencies, dependencies, traceable
from ppmix._reading.tracing import Message, ModelFn, Run, accounted, parts_of
from ppmix.guides import Factor


def with_general(recognised: list[Factor], model: ModelFn, x: np.ndarray, run: Run) -> list[Factor]:
    """The recognised factors that nothing else is tied to, and one `General` for the rest."""
    k = run.trace.n_components
    model = traceable(model, x, k, run)
    made_from = dependencies(model, x, k, run)
    kept = [factor for factor in recognised if _stands_alone(factor, made_from)]
    names = {*run.sites, *run.others} - accounted(*kept)
    roles = tuple(role for role in run.roles if not any(role in f.roles for f in kept))
    latents = {name: run.messages[name] for name in names & set(run.values) - set(run.params)}
    flat = {name for name, site in latents.items() if is_flat(site)}
    scaled = any(site["scale"] is not None for site in latents.values())
    # A `numpyro.factor` on a latent leaves the prior's normaliser unknown.
    tilted = any(made_from.sites[name] - set(run.params) for name in run.others)
    has_flat_components = "components" in roles and flat & made_from.roles["components"]
    general = General(
        roles=roles,
        sites=tuple(site for name, site in run.sites.items() if name in names - set(run.params)),
        reason=", ".join(sorted(names)) or "fixed",
        proper=not (flat or scaled or tilted),
        fewest_rows=run.observation.block_size + 1.0 if has_flat_components else 0.5,
        program=cache(partial(Program, model, x, run, names, roles)),
    )
    return [*kept, general]


def _stands_alone(factor: Factor, made_from: Dependencies) -> bool:
    """Whether its terms are made from its own sites alone, and no other term is."""
    own = accounted(factor)
    terms = [(name in own, parents) for name, parents in made_from.sites.items()]
    terms += [(role in factor.roles, parents) for role, parents in made_from.roles.items()]
    return all(parents <= own if is_own else not parents & own for is_own, parents in terms)


def is_flat(site: Message) -> bool:
    """Whether any of a latent's density is left out."""
    kinds = (dist.ImproperUniform, dist.MaskedDistribution)
    return any(isinstance(part, kinds) for part in parts_of(site["fn"]))
