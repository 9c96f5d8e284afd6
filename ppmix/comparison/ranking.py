"""`ppmix.compare`: decide which figures the fits can share, and rank by one."""

from collections import ChainMap
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import softmax

from ppmix._posterior import importance
from ppmix._posterior.loo import leave_one_out
from ppmix._posterior.sampling import fitted_rows
from ppmix._util.arguments import check_choice
from ppmix._util.isolation import one_blas_thread
from ppmix._util.text import printable
from ppmix.comparison.measures import check_measures
from ppmix.comparison.table import Comparison, Entry
from ppmix.data.census import difference
from ppmix.data.extras import NAMES
from ppmix.families.abilities import Differentiates
from ppmix.report import family, structure
from ppmix.result import Fit

Fits = dict[Hashable, Fit]

_REMEDY = "Compare the held-out density instead: ppmix.compare(fits, held_out=new_rows)."


def compare(
    fits: Mapping[Any, Fit] | Sequence[Fit],
    x: Any = None,
    *,
    held_out: Any = None,
    by: str | None = None,
    draws: int | None = None,
    seed: Any = 0,
    held_out_extras: Mapping[str, Any] | None = None,
    **extras: Any,
) -> Comparison:
    """Rank fits of the same rows by their `log_evidence`.

    Args:
        fits: `{name: fit}`, or a list of fits.
        x: the fitted rows. Adds importance-sampled evidence and PSIS-LOO, each with its k-hat.
        held_out: rows that no fit has seen. Adds their mean log density, which every fit has.
        by: "log_evidence", "sampled_evidence", "loo" or "held_out". The default is
            "log_evidence", or "held_out" where the evidences cannot be compared.
        draws: for importance sampling; 4,000 unless the rows are very many.
        held_out_extras: `{"covariates": ..., "errors": ..., "groups": ...}` of `held_out`.
        **extras: `covariates=`, `errors=` and `groups=` of x, or without x of `held_out`. Each fit
            takes those that it was fitted with.

    Example:
        >>> x = ppmix.datasets.galaxies()
        >>> ppmix.compare({k: ppmix.fit(x, n_components=k) for k in (1, 3)}).best_name
        3
    """
    named = _checked(fits)
    check_choice("by", by, (None, "log_evidence", "sampled_evidence", "loo", "held_out"))
    unlike = _different_data(named)
    obstacle = unlike or _without_evidence(named)
    by = by or ("held_out" if obstacle and held_out is not None else "log_evidence")
    if unlike and x is not None:
        raise ValueError(f"No one x holds the rows of every fit: {unlike}. {_REMEDY}")
    if obstacle and by.endswith("evidence"):
        by_loo = "" if unlike else " On the fitted rows, use ppmix.compare(fits, x, by='loo')."
        raise ValueError(f"The evidences cannot be compared: {obstacle}. {_REMEDY}{by_loo}")
    if by in ("sampled_evidence", "loo") and x is None:
        raise ValueError(f"by={by!r} needs the fitted rows: ppmix.compare(fits, x, by={by!r}).")
    if by == "held_out" and held_out is None:
        raise ValueError("by='held_out' needs rows that no fit has seen: pass held_out=new_rows.")

    if x is None and held_out_extras is None:
        held_out_extras, extras = extras, {}
    needs_covariates = any("covariates" in fit.density.extras.names for fit in named.values())
    if held_out is not None and needs_covariates and "covariates" not in (held_out_extras or {}):
        raise ValueError(
            "The held-out rows need their covariates: pass held_out_extras={'covariates': ...}."
        )
    _check_extras(named, x, "x", extras)
    _check_extras(named, held_out, "held_out", held_out_extras or {})

    parts = [] if obstacle else [_evidence(named)]
    if held_out is not None:
        parts.append(_held_out(named, held_out, held_out_extras or {}))
    if x is not None:
        parts.append(
            [_sampled(fit, x, extras, not obstacle, draws, seed) for fit in named.values()]
        )
    entries = [
        _entry(name, fit, ChainMap(*figures))
        for (name, fit), *figures in zip(named.items(), *parts)
    ]
    entries.sort(key=lambda entry: -getattr(entry, by))
    ranked = {entry.name: named[entry.name] for entry in entries}
    notes = [f"The evidences are left out: {obstacle}."] if obstacle else []
    limit = importance.khat_limit(
        draws or min(importance.n_draws(fit, None) for fit in named.values())
    )
    return Comparison(
        ranked,
        tuple(entries),
        by,
        (*notes, *_cautions(ranked, entries, limit), *_own_notes(ranked)),
    )


def _checked(fits: object) -> Fits:
    if not isinstance(fits, Mapping | list | tuple):
        raise TypeError(f"Give the fits as {{name: fit}} or as a list, not {fits!r:.60}.")
    named = dict(fits if isinstance(fits, Mapping) else enumerate(fits))
    if not named:
        raise ValueError("There are no fits to compare.")
    for name, fit in named.items():
        if not isinstance(fit, Fit):
            raise TypeError(f"{name!r} is a {type(fit).__name__}, not the result of ppmix.fit.")
    (first, one), *others = named.items()
    for name, other in others:
        by_name = bool(one.columns and other.columns)
        kept = [_fitted_columns(fit, by_name) for fit in (one, other)]
        if set(kept[0]) != set(kept[1]):
            raise ValueError(
                f"{first!r} describes the columns {kept[0]} and {name!r} {kept[1]}, so not even "
                "their held-out densities can be compared. Fit both to the same columns, without "
                "any that is constant or a combination of others."
            )
    check_measures(named)
    return named


def _fitted_columns(fit: Fit, by_name: bool) -> list[Hashable]:
    columns = fit.density.columns
    return [columns.labels()[j] if by_name else j for j in columns.kept.tolist()]


def _check_extras(fits: Fits, rows: Any, whose: str, extras: Mapping[str, Any]) -> None:
    for name in (name for name, values in extras.items() if values is not None):
        if name not in NAMES:
            raise TypeError(f"Unexpected argument {name!r}; rows may have {', '.join(NAMES)}.")
        if rows is None:
            raise ValueError(f"{name} is given for {whose}, but {whose} itself is not.")
        if not any(name in fit.density.extras.names for fit in fits.values()):
            raise ValueError(f"None of the fits was made with {name}=, so none can use them.")


def _own(fit: Fit, extras: Mapping[str, Any]) -> dict[str, Any]:
    return {name: values for name, values in extras.items() if name in fit.density.extras.names}


def _different_data(fits: Fits) -> str | None:
    """Their extras may differ: every evidence is a density of x alone, given all of those."""
    (first, one), *others = fits.items()
    for name, other in others:
        if one.columns and other.columns and one.columns != other.columns:
            return f"{first!r} and {name!r} were fitted to different columns, or in another order"
        if what := difference(one.census.of_cells, other.census.of_cells):
            hint = _on_copies({first: one, name: other})
            return f"{first!r} and {name!r} were fitted to different {what}{hint}"
    return None


def _on_copies(pair: Fits) -> str:
    """Whether copies of a row are evidence depends on the likelihood, so the weights may too."""
    discounting = [name for name, fit in pair.items() if fit.declaration.weighting.changes_weights]
    if len(discounting) != 1 or len({fit.n_rows for fit in pair.values()}) > 1:
        return ""
    return (
        f" (only {discounting[0]!r} discounts its weights or copies of rows; if x is the same, "
        "fit both with weighting='counts')"
    )


def _without_evidence(fits: Fits) -> str | None:
    for name, fit in fits.items():
        if not fit.declaration.guide.is_proper:
            return f"{name!r} has an improper prior, whose evidence holds an arbitrary constant"
        if fit.log_evidence is None:
            return f"{name!r} was fitted by {fit.objective!r}, which gives no bound on the evidence"
    return None


def _evidence(fits: Fits) -> list[dict[str, float]]:
    values = np.array([fit.log_evidence for fit in fits.values()], dtype=float)
    columns = zip(values.tolist(), (values - values.max()).tolist(), softmax(values).tolist())
    return [dict(zip(("log_evidence", "difference", "probability"), row)) for row in columns]


def _held_out(fits: Fits, rows: Any, extras: Mapping[str, Any]) -> list[dict[str, float]]:
    """The mean log density, and the standard error of its paired difference from the best."""
    scores = np.array([fit.score_samples(rows, **_own(fit, extras)) for fit in fits.values()])
    means = scores.mean(1)
    errors = (scores - scores[means.argmax()]).std(1) / np.sqrt(max(scores.shape[1] - 1, 1))
    return [{"held_out": m, "held_out_se": e} for m, e in zip(means.tolist(), errors.tolist())]


@one_blas_thread()
def _sampled(
    fit: Fit, x: Any, extras: Mapping[str, Any], evidence: bool, draws: int | None, seed: Any
) -> dict[str, float]:
    if fit.resolution is not None:
        # Like the bound, these figures dither every rounded column, so that all fits pay alike.
        fit = replace(fit, posterior_factors=None, posterior_counts=None, dither=None)
    rows = fitted_rows(fit, x, **_own(fit, extras))
    rng = np.random.default_rng(seed)
    loo, se, khat, log_weights = leave_one_out(fit, rows, draws, rng)
    figures = {"loo": loo, "loo_se": se, "loo_khat": khat}
    if evidence:
        sampled, khat = importance.evidence(fit, rows, draws, rng, log_weights)
        figures |= {"sampled_evidence": sampled, "evidence_khat": khat}
    return figures


def _entry(name: Hashable, fit: Fit, figures: Mapping[str, float]) -> Entry:
    return Entry(
        name,
        fit.n_components,
        family(fit),
        structure(fit),
        fit.density.noise is not None,
        fit.objective,
        fit.declaration.guide.n_learned,
        0 if fit.resolution is None else int(np.count_nonzero(fit.resolution)),
        **figures,
    )


def _own_notes(fits: Fits) -> list[str]:
    """Each note of the fits once, after the names of those that have it."""
    holders: dict[str, list[Hashable]] = {}
    for name, fit in fits.items():
        for note in fit.notes:
            holders.setdefault(note, []).append(name)
    notes = []
    for note, names in holders.items():
        whose = "Every fit" if 1 < len(names) == len(fits) else ", ".join(map(printable, names))
        notes.append(f"{whose}: {note}")
    return notes


def _is_discrete(fit: Fit) -> bool:
    """Whether a user's likelihood gives probabilities, and so has nothing to round."""
    family = fit.declaration.guide.observation
    return isinstance(family, Differentiates) and family.is_discrete


def _cautions(fits: Fits, entries: list[Entry], limit: float) -> list[str]:
    notes = []
    if stopped := [name for name, fit in fits.items() if not fit.converged]:
        notes.append(f"{stopped} did not converge, and may rank too low.")
    for what, field in (("The sampled evidence", "evidence_khat"), ("LOO", "loo_khat")):
        if rough := [e.name for e in entries if (getattr(e, field) or 0) > limit]:
            notes.append(f"{what} is unreliable for {rough}: k-hat is above {limit:.2g}.")
    if len({entry.n_rounded for entry in entries if not _is_discrete(fits[entry.name])}) > 1:
        notes.append(
            "The fits treat different columns as rounded, which costs a fit some evidence. "
            "Give every model the same resolution=."
        )
    return notes
