"""Find how a model that is not canonical can be run on one row at a time."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from numpyro.primitives import Messenger

from ppmix._reading.spelling.form import (
    Form,
    Sites,
    constants_evaluated,
    dependent_rows,
    form_of,
    free_shapes,
    survey,
)
from ppmix._reading.spelling.likelihood import (
    ASSIGNMENT,
    ByGroup,
    Entry,
    Method,
    RowLikelihood,
    Source,
)
from ppmix._reading.spelling.signature import Call
from ppmix._reading.spelling.verifying import verify
from ppmix._reading.tracing import FormError, Message, explained, probed
from ppmix.families.records import Array

Rows = Mapping[str, np.ndarray]
_OWN = "row constant"
# As written, a model may factorise a matrix for each row.
_MOST_VERIFIED = 5003


def source_of(call: Call, rows: Rows, k: int, sites: Sites) -> Source:
    """The rows' axis is known by its length, so rows as few as K, d or the groups are repeated."""
    n = len(rows["x"])
    shapes = [*free_shapes(sites).values(), *(array.shape[1:] for array in rows.values())]
    lengths = {*range(k + 3), *(length for shape in shapes for length in shape)}
    if n in lengths:
        rows = repeated(rows, next(m for m in range(7, 8 + len(lengths)) if m * n not in lengths))
        try:
            sites = survey(call, rows, k)
        except (TypeError, ValueError):  # it closes over arrays of N rows
            rows = {name: array[:n] for name, array in rows.items()}
    return Source(call, rows, k, form_of(sites, rows["x"]))


def repeated(rows: Rows, times: int) -> Rows:
    return {name: np.concatenate([array] * times) for name, array in rows.items()}


def staged(source: Source, n: int) -> tuple[RowLikelihood, dict[str, np.ndarray]]:
    """The verified likelihood, and by name the constants that its n rows must bring."""
    # Where JAX follows the rows, the likelihood serves any others as well.
    with suppress(Exception):
        return _verified(_most_traced(source, _inputs(source), eagerly=False), n)
    with explained(source.rows["x"], source.k):
        likelihood = _most_traced(source, _inputs(source) - set(source.rows), eagerly=True)
    try:
        return _verified(likelihood, n)
    except FormError:
        raise
    except (IndexError, TypeError, ValueError) as error:
        how = "mixes the rows' axis with others, or moves along it"
        raise dependent_rows(source.form.observed[0].name, how) from error


def restaged(source: Source, method: Method, own: Rows, n: int) -> RowLikelihood:
    """The likelihood at another K or precision, whose rows bring the constants in `own`."""
    likelihood = RowLikelihood(source, method)
    if set(name_constants(likelihood, own, n)) != set(own):
        raise FormError(
            f"Site {source.form.observed[0].name!r} is made from an array with a value for each "
            "row that changes with n_components, or has changed since the fit. Build it with "
            "jax.numpy, from covariates=."
        )
    return likelihood


def name_constants(likelihood: RowLikelihood, known: Rows, n: int) -> dict[str, np.ndarray]:
    """Set its `entries`, and return the `known` constants with any that it adds."""
    own = dict(known)
    likelihood.entries = []
    for constant in likelihood.constants:
        same = (name for name, array in own.items() if is_close(constant[:n], array))
        entry: Entry | None = next(same, None) or _without_rows(constant, likelihood)
        if entry is None:
            entry = f"{_OWN} {len(own)}"
            own[entry] = np.array(constant[:n])
        likelihood.entries.append(entry)
    return own


def _without_rows(constant: np.ndarray, likelihood: RowLikelihood) -> Entry | None:
    """The entry of a constant that no row needs to bring."""
    rows = likelihood.source.rows
    method = likelihood.method
    # As in `means[np.arange(len(x)), z]`. No other use of it passes `verify`.
    if not method.eagerly and np.array_equal(constant.ravel(), np.arange(len(constant))):
        return np.asarray(constant[0])
    # What NumPy made of rows that happen to be alike would differ for new rows.
    untraced = set(rows) - method.traced - {"x"}
    is_mask_of_x = constant.dtype == bool and "x" not in method.traced and not likelihood.is_indexed
    if untraced - {"groups"} or is_mask_of_x:
        return None
    if (constant == constant[0]).all():
        return np.asarray(constant[0])
    if untraced and constant.dtype.kind == "i":
        table = constant[np.unique(rows["groups"], return_index=True)[1]]
        if len(table) > rows["groups"].max() and np.array_equal(table[rows["groups"]], constant):
            return ByGroup(table)
    return None


def is_close(one: np.ndarray, other: np.ndarray) -> bool:
    """To the precision of the first, in each column's own units."""
    if one.shape != other.shape or one.dtype.kind != other.dtype.kind:
        return False
    if one.dtype.kind != "f":
        return np.array_equal(one, other)
    size = np.where(np.isfinite(other), np.abs(other), 0).max(0)
    tolerance = np.finfo(one.dtype).eps ** 0.7
    return bool(np.isclose(one, other, 0, tolerance * size, equal_nan=True).all())


def _inputs(source: Source) -> set[str]:
    return {*source.rows, *[ASSIGNMENT] * (source.form.assignment is not None)}


def _most_traced(source: Source, inputs: set[str], eagerly: bool) -> RowLikelihood:
    with suppress(Exception):
        return RowLikelihood(source, Method(frozenset(inputs), eagerly))
    best = None
    traced: frozenset[str] = frozenset()
    for name in sorted(inputs, key=lambda name: name != ASSIGNMENT):
        with suppress(Exception):
            best = RowLikelihood(source, Method(traced | {name}, eagerly))
            traced = best.method.traced
    return best or RowLikelihood(source, Method(traced, eagerly))


def _verified(likelihood: RowLikelihood, n: int) -> tuple[RowLikelihood, dict[str, np.ndarray]]:
    own = name_constants(likelihood, {}, n)
    source = likelihood.source
    checked = None
    if n > _MOST_VERIFIED:
        checked = on_rows(likelihood, {name: a[:_MOST_VERIFIED] for name, a in source.rows.items()})
    if checked is None:
        _verify(likelihood, own)
    else:
        _verify(checked, name_constants(checked, {}, _MOST_VERIFIED))
    return likelihood, own


def _verify(likelihood: RowLikelihood, own: Rows) -> None:
    source = likelihood.source
    values: dict[str, Array] = {}

    def prior(x: np.ndarray, k: int) -> None:
        values.update(run_prior(source, likelihood.method.eagerly))

    probed(prior, source.rows["x"], source.k, 0, {})
    verify(likelihood, values, own)


def on_rows(likelihood: RowLikelihood, rows: Rows) -> RowLikelihood | None:
    """As the model has it when it is run on other rows; None if it fails on them."""
    call = likelihood.source.call
    k = likelihood.source.k
    try:
        return RowLikelihood(source_of(call, rows, k, survey(call, rows, k)), likelihood.method)
    except (IndexError, TypeError, ValueError):
        return None


def run_prior(source: Source, eagerly: bool) -> dict[str, Array]:
    """Emit the prior's sites, as the model has them on all its rows, and return their values."""
    prior = _Prior(source.form, source.n)
    if source.form.prior:
        with suppress(_PriorDone), constants_evaluated(eagerly), prior:
            source.call(source.rows, source.k)
    return prior.values


class _PriorDone(Exception):
    """The rest of the model is its likelihood, which would cost a pass over the rows."""


class _Prior(Messenger):
    """Hide the sites of the rows, and stop the model after the last of the others."""

    def __init__(self, form: Form, n: int) -> None:
        self.form = form
        self.n = n
        self.values: dict[str, Any] = {}
        super().__init__()

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "plate":
            msg["stop"] = msg["args"][0] == self.n
        elif msg["type"] in ("sample", "deterministic") and msg["name"] not in self.form.prior:
            msg["stop"] = True
            if msg["name"] == self.form.assignment:
                msg["value"] = np.zeros(self.form.assignment_shape, int)

    def postprocess_message(self, msg: Message) -> None:
        name = msg.get("name")
        if msg["type"] == "plate":
            return
        if name in self.form.free:
            self.values[name] = msg["value"]
        if name == self.form.prior[-1]:
            raise _PriorDone
