"""`ppmix.select`: fit the built-in families and structures, and rank them."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple, cast

from ppmix import models
from ppmix._search.rival import Rival
from ppmix._util.arguments import check_choice
from ppmix.comparison.ranking import compare
from ppmix.comparison.table import Comparison
from ppmix.data.summary import Summary
from ppmix.families.elliptical.structure import STRUCTURES
from ppmix.families.low_rank.records import FACTOR_STRUCTURES, OWN_FACTORS, TIED_FACTORS
from ppmix.families.regression.linear_rows import MOST_COLUMNS_WITH_ERRORS
from ppmix.fitting import fit
from ppmix.result import Fit
from ppmix.structures import MANY_COLUMNS, Contest, Fitter, evidence

_FAMILIES: dict[str, Any] = {"gaussian": models.dnw, "student_t": models.student_t}
_STRUCTURES = (*STRUCTURES, *FACTOR_STRUCTURES)
# In fewer columns, one factor and a diagonal have as many entries as a full matrix.
_FEWEST_FACTOR_COLUMNS = 4


class Candidate(NamedTuple):
    family: str
    structure: str
    noise: bool

    @property
    def name(self) -> str:
        return f"{self.family} {self.structure}{' noise' if self.noise else ''}"

    @property
    def model(self) -> models.Model:
        return _FAMILIES[self.family](covariance=self.structure, noise=self.noise)

    def n_differences(self, other: "Candidate") -> int:
        return sum(mine != theirs for mine, theirs in zip(self, other))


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

    Each candidate starts from an earlier one, and seeks its own K for as long as it could win.
    The table's notes name those that were left unfinished.

    Args:
        x: the rows, as for `fit`.
        family: "gaussian", "student_t", or both.
        covariance: any of "full", "tied", "diag", "spherical", "factor" and "tied_factor". The last
            two are for Gaussians. Beside others, they are tried from 4 and from 32 numeric columns.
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
    fits: dict[Candidate, Fit] = {}
    # Only moves can take a start from another structure's K to its own.
    finds_k = options.get("search", "moves") == "moves" and not options.get("n_components")

    def table() -> Comparison:
        named = {candidate.name: found for candidate, found in fits.items()}
        return compare(named, held_out=held_out, held_out_extras=held_out_extras)

    def run(fitted: Fitter, summary: Summary) -> Fit:
        first, *waiting = _candidates(families, structures, noises, summary)
        fits[first] = fitted(first.model)
        if held_out is not None:
            table()  # refuses wrong rows before the long part
        # In many columns, one structure may see clusters where another sees none.
        shares_starts = finds_k and summary.n_numeric < MANY_COLUMNS
        while waiting:
            best = max(fits, key=lambda one: evidence(fits[one]))
            candidate = min(waiting, key=best.n_differences)
            waiting.remove(candidate)
            alike = [found for one, found in fits.items() if one.structure == candidate.structure]
            start = max(alike, key=evidence, default=fits[best] if shares_starts else None)
            is_long_shot = bool(alike) and best.n_differences(candidate) > 1
            rival = Rival(evidence(fits[best]), is_long_shot)
            given = {} if start is None else {"init": start}
            fits[candidate] = fitted(candidate.model, rival=rival, **given)
        return max(fits.values(), key=evidence)

    fit(x, cast(Any, Contest(run)), **options)
    return table()


def _candidates(
    families: list[str], structures: list[str], noises: list[bool], summary: Summary
) -> list[Candidate]:
    """Those that these rows allow and tell apart."""
    d, extras = summary.n_numeric, {*summary.extras.names}
    if len(structures) > 1 and "gaussian" not in families:
        structures = [name for name in structures if name not in FACTOR_STRUCTURES] or structures
    if d < MANY_COLUMNS:
        structures = [name for name in structures if name != TIED_FACTORS] or structures
    if "errors" in extras and d > MOST_COLUMNS_WITH_ERRORS:
        structures = [name for name in structures if name not in ("full", "tied")] or structures
    return [
        Candidate(family, structure, noisy)
        for structure, noisy, family in product(_distinct(structures, d), noises, families)
        if family == families[0] or (structure not in FACTOR_STRUCTURES and d > 0)
    ]


def _distinct(structures: list[str], d: int) -> list[str]:
    """Those that differ in d numeric columns."""
    if d == 0 or len(structures) == 1:
        return structures[:1]
    if d < _FEWEST_FACTOR_COLUMNS:
        structures = [structure for structure in structures if structure != OWN_FACTORS]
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
