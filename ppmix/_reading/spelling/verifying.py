"""Check that a row's density on its own is the one that the model gives it among all the rows."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppmix._reading.spelling.form import Sites, dependent_rows
from ppmix._reading.spelling.likelihood import ASSIGNMENT, Arrays, Part, RowLikelihood, Source
from ppmix._reading.spelling.one_row import rows_first
from ppmix._reading.spelling.row_mixture import log_prob
from ppmix._reading.tracing import EXPECTED_FORM, FormError, check_weights
from ppmix._reading.validity import check_form, structured_arguments
from ppmix.families.records import Array

_N_CHECKED = 64
# The program runs once, so it pays to compile it quickly.
_QUICKLY = {"xla_backend_optimization_level": 0}


def verify(likelihood: RowLikelihood, values: Arrays, own: Arrays) -> None:
    """At these `values` of the sites, and random assignments. `own` has the rows' constants."""
    source = likelihood.source
    form = source.form
    rng = np.random.default_rng(0)
    z = rng.integers(form.n_components, size=source.n)
    chosen = np.linspace(0, source.n - 1, min(_N_CHECKED, source.n)).astype(int)
    rows = {name: array[chosen % len(array)] for name, array in {**source.rows, **own}.items()}
    rows["x"] = rows["x"].reshape(len(chosen), -1)
    traced = {name: a for name, a in source.rows.items() if name in likelihood.method.traced}

    labels: list[tuple[str, str, Any]] = []  # of the arguments that `both_ways` returns

    def run(values: Arrays, traced: Arrays, given: Array, z: np.ndarray) -> Sites:
        z = given if ASSIGNMENT in likelihood.method.traced else z
        return source.run(values, traced, z, likelihood.method.eagerly)

    def both_ways(values: Arrays, traced: Arrays, assigned: Array, rows: Arrays) -> Any:
        sites = run(values, traced, assigned, z)
        whole = jax.tree.map(lambda array: array[chosen], _among_all(source, sites))
        alone = jax.vmap(lambda row: _alone(likelihood, values, row))(rows)
        priors = [_priors_after_assignment(source, sites)] * 2
        if priors[0]:
            priors[1] = _priors_after_assignment(source, run(values, traced, 0 * assigned, 0 * z))
        arguments = []
        for site, parts in zip(form.observed, _parts_by_site(source, sites)):
            for name, value, constraint in (
                a for p in parts for a in structured_arguments(p.distribution)
            ):
                labels.append((site.name, name, constraint))
                arguments.append(value)
        return whole, alone, priors, arguments

    checks = jax.jit(both_ways, compiler_options=_QUICKLY)(values, traced, z, rows)
    (mixing, whole), (own_mixing, alone), priors, arguments = jax.tree.map(np.asarray, checks)
    for (site_name, argument, constraint), value in zip(labels, arguments):
        check_form(site_name, argument, value, constraint)
    for name, density in priors[0].items():
        if not _agree(density, priors[1][name]):
            raise FormError(
                f"Site {name!r} depends on the assignments {form.assignment!r}, which only "
                f"observed sites may. {EXPECTED_FORM}"
            )
    assigning = form.assignment or form.name
    if not all(_agree(mixing[name], own_mixing[name]) for name in mixing):
        raise dependent_rows(assigning, "gives a row weights that depend on other rows")
    if "probs" in mixing:
        check_weights(assigning, mixing["probs"])
    for site, among_all, on_its_own in zip(form.observed, whole, alone):
        if form.assignment is not None:
            on_its_own = np.take_along_axis(on_its_own, z[chosen, None], 1)
        if not _agree(among_all, on_its_own):
            raise dependent_rows(site.name, "gives a row a density that depends on other rows")


def _among_all(source: Source, sites: Sites) -> tuple[Arrays, list[Array]]:
    """The (N, K) argument of the weights, and each site's (N, K) log densities, or (N, 1) at z."""
    name, weights = source.distributions(sites)[0]
    k = source.form.n_components
    densities = []
    for site, parts in zip(source.form.observed, _parts_by_site(source, sites)):
        value = jnp.asarray(sites[site.name]["value"])
        each = []
        for part in parts:
            density = rows_first(log_prob(part.distribution, value.reshape(part.shape)), source.n)
            each.append(density.reshape(source.n, part.width, -1).sum(2))
        densities.append(jnp.concatenate(each, 1))
    return {name: jnp.broadcast_to(jnp.reshape(weights, (-1, k)), (source.n, k))}, densities


def _parts_by_site(source: Source, sites: Sites) -> list[tuple[Part, ...]]:
    return list(zip(*source.parts(source.distributions(sites)[1], source.n)))


def _alone(likelihood: RowLikelihood, values: Arrays, row: Arrays) -> tuple[Arrays, list[Array]]:
    def densities(parts: list[Part]) -> list[Array]:
        each = (log_prob(part.distribution, part.cells(row["x"])) for part in parts)
        return [density.reshape(parts[0].width, -1).sum(1) for density in each]

    return likelihood.mixing(values, row), likelihood.each(densities, values, row)


def _priors_after_assignment(source: Source, sites: Sites) -> dict[str, Array]:
    names = list(sites)
    if source.form.assignment is None:
        return {}
    later = (sites[name] for name in names[names.index(source.form.assignment) :])
    return {
        site["name"]: jnp.sum(site["fn"].log_prob(site["value"]))
        for site in later
        if site["type"] == "sample" and site["name"] in source.form.prior
    }


def _agree(one: np.ndarray, other: np.ndarray) -> bool:
    return one.shape == other.shape and np.allclose(one, other, 1e-9, 1e-9, equal_nan=True)
