"""`ppmix.select`: fit the built-in families and structures, and rank them."""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any

from ppmix import models
from ppmix._util.arguments import check_choice
from ppmix.comparison.ranking import compare
from ppmix.comparison.table import Comparison
from ppmix.data.extras import NAMES
from ppmix.data.table import as_table
from ppmix.families.elliptical.structure import STRUCTURES
from ppmix.families.regression.family import MOST_COLUMNS_WITH_ERRORS
from ppmix.fitting import fit
from ppmix.result import Fit
from ppmix.structures import challenger, evidence

_FAMILIES: dict[str, Any] = {"gaussian": models.dnw, "student_t": models.student_t}
_STRUCTURES = (*STRUCTURES, "factor")
# In fewer columns, one factor and a diagonal have as many entries as a full matrix.
_FEWEST_FACTOR_COLUMNS = 4


def select(
    x: Any,
    *,
    family: str | Sequence[str] = tuple(_FAMILIES),
    covariance: str | Sequence[str] = _STRUCTURES,
    noise: bool | Sequence[bool] = (False, True),
    held_out: Any = None,
    held_out_extras: Mapping[str, Any] | None = None,
    **options: Any,
) -> Comparison:
    """Fit each family and covariance structure, with and without noise, and rank the fits.

    Each candidate finds its own K. Only the first of a structure searches from nothing: the
    others start from the best of that structure so far.

    Args:
        x: the rows, as for `fit`.
        family: "gaussian", "student_t", or both.
        covariance: any of "full", "tied", "diag", "spherical" and "factor". The last is for
            Gaussians, and beside others it is tried only in four numeric columns or more.
        noise: False, True, or both.
        held_out: rows whose mean log density the table is to show too.
        held_out_extras: their `{"covariates": ..., "errors": ..., "groups": ...}`.
        **options: those of `fit`, such as `covariates`, `labels`, `max_components` and `seed`.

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
    structures = _choices("covariance", covariance, _STRUCTURES)
    extras = {name for name in NAMES if options.get(name) is not None}
    if len(structures) > 1 and ("gaussian" not in families or extras - {"groups"}):
        structures = [structure for structure in structures if structure != "factor"]
    if "errors" in extras and as_table(x).values.shape[1] > MOST_COLUMNS_WITH_ERRORS:
        structures = [name for name in structures if name in ("diag", "spherical")] or structures

    may_cap = not (options.get("n_components") or options.get("max_components"))
    fits: dict[Hashable, Fit] = {}
    leaders: dict[str, Fit] = {}
    for structure, noisy, name in product(structures, noises, families):
        # The first fit tells how many of the columns are numeric.
        d = next((found.data.n_numeric for found in fits.values()), None)
        is_first_family = name == families[0]
        if d is not None and structure not in _distinct(structures, d):
            continue
        if not is_first_family and (structure == "factor" or d == 0):
            continue
        model = _FAMILIES[name](covariance=structure, noise=noisy)
        leader = leaders.get(structure)
        given = dict(options, init=leader) if leader else options
        best = max(fits.values(), key=evidence, default=None) if may_cap else None
        found = challenger(partial(fit, x, **given), model, best)
        fits[f"{name} {structure}{' noise' if noisy else ''}"] = found
        leaders[structure] = max(leader or found, found, key=evidence)
        if held_out is not None and len(fits) == 1:
            # Refuse wrong rows before the long part.
            compare(fits, held_out=held_out, held_out_extras=held_out_extras)
    return compare(fits, held_out=held_out, held_out_extras=held_out_extras)


def _distinct(structures: list[str], d: int) -> list[str]:
    """Those that differ in d numeric columns."""
    if d == 0 or len(structures) == 1:
        return structures[:1]
    if d < _FEWEST_FACTOR_COLUMNS:
        structures = [structure for structure in structures if structure != "factor"]
    if d > 1:
        return structures
    # In one column, only tied variances differ from the rest.
    free = [structure for structure in structures if structure != "tied"]
    return [structure for structure in structures if structure not in free[1:]]


def _choices(name: str, given: Any, allowed: tuple[Any, ...]) -> list[Any]:
    chosen = list(given) if isinstance(given, list | tuple | set) else [given]
    for choice in chosen or [given]:
        check_choice(name, choice, allowed)
    return [choice for choice in allowed if choice in chosen]
