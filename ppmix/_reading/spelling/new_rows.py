"""The constants of new rows, for a model that makes them where JAX cannot follow."""

import numpy as np

from ppmix._reading.spelling.form import dependent_rows
from ppmix._reading.spelling.likelihood import RowLikelihood
from ppmix._reading.spelling.staging import Rows, is_close, on_rows, repeated


def constants_on(likelihood: RowLikelihood, rows: Rows) -> dict[str, np.ndarray] | None:
    """What the model makes of other rows; None if it does not run on them in the same way."""
    other = on_rows(likelihood, rows)
    if other is None or len(other.constants) != len(likelihood.constants):
        return None
    pairs = zip(likelihood.entries, other.constants)
    return {name: array[: len(rows["x"])] for name, array in pairs if isinstance(name, str)}


def follows_rows(likelihood: RowLikelihood, rows: Rows, own: Rows) -> bool:
    """Whether each row's constants are made from that row, and move with it in a shuffle."""
    order = np.random.default_rng(0).permutation(len(rows["x"]))
    shuffled = constants_on(likelihood, {name: array[order] for name, array in rows.items()})
    return shuffled is not None and all(is_close(shuffled[n], own[n][order]) for n in own)


def refuse_lags(likelihood: RowLikelihood, rows: Rows, own: Rows) -> None:
    """For constants that do not follow their rows: they must not be made from other rows of x."""
    if constants_on(likelihood, repeated(rows, 2)) is None:
        return  # they come from arrays that the model closes over
    other = constants_on(likelihood, {**rows, "x": rows["x"][::-1]})
    if other is not None and not all(is_close(other[name], own[name]) for name in own):
        raise dependent_rows(likelihood.source.form.observed[0].name, "uses other rows of x")


def of_new_rows(likelihood: RowLikelihood, rows: Rows, own: Rows, new: Rows) -> Rows | None:
    """Run the model on the fitted rows and the new ones together; None if that changes the former.

    A change of origin and unit is undone, as when a covariate is standardised by its own moments.
    """
    n = len(rows["x"])
    made = constants_on(
        likelihood, {name: np.concatenate([rows[name], new[name]]) for name in rows}
    )
    if made is None or any(made[name].shape[1:] != own[name].shape[1:] for name in own):
        return None
    for name, fitted in own.items():
        if not is_close(made[name][:n], fitted) and fitted.dtype.kind == "f":
            now = made[name][:n]
            spread = now.std(0)
            unit = np.divide(fitted.std(0), spread, out=np.ones_like(spread), where=spread > 0)
            made[name] = fitted.mean(0) + unit * (made[name] - now.mean(0))
        if not is_close(made[name][:n], fitted):
            return None
    return {name: array[n:] for name, array in made.items()}
