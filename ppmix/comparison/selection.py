"""`ppmix.select`: fit the built-in families and structures, and rank them."""

from collections.abc import Hashable, Sequence
from typing import Any

from ppmix import models
from ppmix._reading.tracing import ModelFn
from ppmix._util.arguments import check_choice
from ppmix.comparison.ranking import compare
from ppmix.comparison.table import Comparison
from ppmix.data.table import as_table
from ppmix.families.elliptical.structure import STRUCTURES
from ppmix.fitting import fit
from ppmix.result import Fit

_FAMILIES: dict[str, Any] = {"gaussian": models.dnw, "student_t": models.student_t}
_SPARE_COMPONENTS = 10
_HOPELESS_PER_ROW = 0.1


def select(
    x: Any,
    *,
    family: str | Sequence[str] = tuple(_FAMILIES),
    covariance: str | Sequence[str] = tuple(STRUCTURES),
    noise: bool | Sequence[bool] = (False, True),
    held_out: Any = None,
    **options: Any,
) -> Comparison:
    """Fit each family and covariance structure, with and without noise, and rank the fits.

    Each candidate finds its own K. Only the first of a structure searches from nothing: the
    others start from the best of that structure so far.

    Args:
        x: the rows, as for `fit`.
        family: "gaussian", "student_t", or both.
        covariance: any of "full", "tied", "diag" and "spherical".
        noise: False, True, or both.
        held_out: rows whose mean log density the table is to show too.
        **options: those of `fit`, such as `labels`, `sample_weight`, `max_components` and `seed`.

    Example:
        >>> table = ppmix.select(ppmix.datasets.galaxies(), covariance="full", noise=False)
        >>> sorted(table)
        ['gaussian full', 'student_t full']
    """
    if refused := {"model", "objective"} & set(options):
        raise TypeError(
            f"select ranks the built-in models by their evidence, so it takes no "
            f"{min(refused)}=. Fit the candidates yourself, and pass them to ppmix.compare."
        )
    families = _choices("family", family, tuple(_FAMILIES))
    noises = _choices("noise", noise, (False, True))
    structures = _choices("covariance", covariance, tuple(STRUCTURES))
    if as_table(x).values.shape[1] == 1:
        # In one column, only tied variances differ from the rest.
        free = [structure for structure in structures if not STRUCTURES[structure].is_tied]
        structures = [structure for structure in structures if structure not in free[1:]]

    fits: dict[Hashable, Fit] = {}
    for structure in structures:
        leader = None
        for noisy in noises:
            for name in families:
                model = _FAMILIES[name](covariance=structure, noise=noisy)
                given = dict(options, init=leader) if leader else options
                found = _candidate(x, model, given, max(fits.values(), key=_evidence, default=None))
                fits[f"{name} {structure}{' noise' if noisy else ''}"] = found
                leader = max(leader or found, found, key=_evidence)
                if held_out is not None and len(fits) == 1:
                    found.density.rows(held_out)  # refuse wrong rows before the long part
    return compare(fits, held_out=held_out)


def _candidate(x: Any, model: ModelFn, options: dict[str, Any], best: Fit | None) -> Fit:
    """A structure that does not suit the rows would tile them with hundreds of components.

    So K is capped at first, and the cap is lifted only for a candidate that could still win.
    """
    if best is None or options.get("n_components") or options.get("max_components"):
        return fit(x, model, **options)
    cap = 2 * best.n_components + _SPARE_COMPONENTS
    options = options | {"max_components": cap}
    found = fit(x, model, **options)
    behind = _evidence(best) - _evidence(found)
    if found.n_components < cap or behind > _HOPELESS_PER_ROW * found.data.total:
        return found
    options |= {"max_components": None, "init": found}
    return fit(x, model, **options)


def _evidence(found: Fit) -> float:
    assert found.log_evidence is not None
    return found.log_evidence


def _choices(name: str, given: Any, allowed: tuple[Any, ...]) -> list[Any]:
    chosen = list(given) if isinstance(given, list | tuple | set) else [given]
    for choice in chosen or [given]:
        check_choice(name, choice, allowed)
    return [choice for choice in allowed if choice in chosen]
