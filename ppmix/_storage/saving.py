"""`Fit.save` and `ppmix.load`: what a file holds, and how the rest is handed back."""

import hashlib
from dataclasses import fields, replace
from typing import Any, NoReturn, TypeVar

import numpy as np

from ppmix import models
from ppmix._fitted.declaration import Declaration
from ppmix._fitted.record import Fitted
from ppmix._posterior.drawn_intervals import marginals_to_save
from ppmix._reading.autodiff import Programs
from ppmix._reading.reading import Reading
from ppmix._reading.tracing import ModelFn
from ppmix._storage import archive, format_1
from ppmix._storage.encoding import UnsavableError, encode
from ppmix._storage.own_factors import SavedFactor
from ppmix._storage.own_models import SavedModel
from ppmix._storage.records import RECORDS
from ppmix._util.frozen import freeze
from ppmix._util.plain import fields_of
from ppmix.data.extras import Arrays
from ppmix.data.frames import check_index
from ppmix.data.labels import recoded
from ppmix.data.table import Table, as_labels, as_weights, one_per_row
from ppmix.data.weighting import Weighting
from ppmix.families.abilities import Differentiates, required
from ppmix.guides import Factor, Guide

_REMEDIES = {
    "x": "its model. Use ppmix.load(path, model=...) with the function that was fitted",
    "label": "its rows' labels. Use ppmix.load(path, labels=...) with those that were fitted",
    "given_weight": "its rows' weights. Use ppmix.load(path, sample_weight=...) with those fitted",
}
_Record = TypeVar("_Record", bound=Fitted)
_IN_ORDER = "A Series must have its index in the order of the fitted rows."


class Loaded(Declaration):
    """A declaration from a file. To touch a part that was not handed back is an error."""

    saved: dict[str, Any]  # as the file has it

    def __getattr__(self, name: str) -> NoReturn:
        if name == "x" and isinstance(self.function, models.Model):
            raise ValueError(
                f"The prior of {self.function} has changed since this fit was saved, so the fit "
                "predicts as it did, but has no NumPyro model. Fit again, with init=fit."
            )
        if name in _REMEDIES:
            raise ValueError(f"This needs more than a saved fit holds: {_REMEDIES[name]}.")
        raise AttributeError(name)

    def __repr__(self) -> str:
        return f"Loaded({self.function!r})"


def save(fit: Fitted, path: archive.PathLike) -> None:
    declaration = fit.declaration
    facts = {f.name: getattr(fit, f.name) for f in fields(fit) if f.name != "declaration"}
    facts["marginals"] = marginals_to_save(fit)
    saved = getattr(declaration, "saved", None) or _without_rows(fit)
    archive.write(path, {"fit": facts, "declaration": saved})


def load(
    kind: type[_Record],
    path: archive.PathLike,
    model: ModelFn | None,
    x: object,
    labels: object,
    sample_weight: object,
    weighting: str | None,
    extras: dict[str, object],
) -> _Record:
    """`ppmix.load`, which gives the `kind` of record to make."""
    content = archive.read(path)
    with archive.refusing_damage(path):
        saved = content["declaration"]
        factors = (f.resolved() if isinstance(f, SavedFactor) else f for f in saved["factors"])
        guide = Guide(tuple(factors), saved["observation"], saved["owner"])
        declaration = object.__new__(Loaded)
        parts = vars(declaration)
        parts.update(
            saved=saved,
            guide=guide,
            function=saved["model"],
            n_rows=saved["n_rows"],
            missing=saved["missing"],
            weighting=Weighting(**saved["weighting"]),
        )
        fit = kind(declaration=declaration, **content["fit"])
        parts["columns"] = fit.density.columns
        parts["extras"] = fit.density.extras
        shape = (fit.density.n_components, len(fit.density.columns.kept))
        if guide.observation.locations(guide.components())[0].shape != shape:
            raise ValueError("its guide and its density disagree")
    check_index({"x": x, "labels": labels, "sample_weight": sample_weight})
    if weighting not in (None, taken := declaration.weighting.kind):
        raise ValueError(f"The weights were fitted as {taken!r}, not as weighting={weighting!r}.")
    parts.update(_row_parts(fit, saved, labels, sample_weight))
    if not isinstance(saved["model"], SavedModel):
        parts.update(_built_in_model(fit, saved["model"], model))
        fit = _with_programs(fit)
    elif model is not None:
        parts.update(_own_model(fit, saved["model"], model, x, extras))
        fit = _with_programs(fit)
    freeze(declaration)
    return fit


def _without_rows(fit: Fitted) -> dict[str, Any]:
    declaration = fit.declaration
    model = declaration.function
    weight = declaration.given_weight
    label = declaration.label
    # Rows without a value have weight 0, even in a fit that was given no weights.
    digest = None if weight is None or np.isin(weight, (0, 1)).all() else _digest(weight)
    return {
        "model": model if _is_record(model) else SavedModel.of(fit.model_name, declaration),
        "factors": [f if _is_record(f) else _own_factor(f) for f in declaration.guide.factors],
        "observation": declaration.guide.observation,
        "owner": declaration.guide.owner,
        "n_rows": declaration.n_rows,
        "missing": declaration.missing,
        "weightless": None if weight is None else np.packbits(weight == 0),
        "weight_digest": digest,
        "weighting": declaration.weighting._asdict(),
        "label_digest": None if label is None else _digest(label),
    }


def _is_record(value: object) -> bool:
    return type(value) in RECORDS.values()


def _own_factor(factor: Factor) -> SavedFactor:
    state = fields_of(factor)
    q_fields = None
    if hasattr(factor.q, "_fields") and not _is_record(factor.q):
        state["q"] = tuple(factor.q)
        q_fields = factor.q._fields
    try:
        encode(state, [])
    except UnsavableError:
        return SavedFactor.of(factor, None, None)
    return SavedFactor.of(factor, state, q_fields)


def _digest(values: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(values, "<f8").data).hexdigest()


def _row_parts(
    fit: Fitted, saved: dict[str, Any], labels: object, sample_weight: object
) -> dict[str, Any]:
    """The weights and labels of the fitted rows, as far as they are known."""
    n = fit.n_rows
    weight = as_weights(sample_weight, fit.n_rows)
    counted = None
    if saved["weightless"] is not None:
        counted = 1.0 - np.unpackbits(saved["weightless"], count=n)
    parts: dict[str, Any] = {"given_weight": counted} if saved["weight_digest"] is None else {}
    if weight is not None:
        weight = weight if counted is None else weight * counted
        fitted = saved["weight_digest"] or _digest(np.ones(n) if counted is None else counted)
        if _digest(weight) != fitted:
            raise ValueError(f"sample_weight is not what was fitted, row for row. {_IN_ORDER}")
        parts.setdefault("given_weight", weight)
    if labels is not None:
        parts["label"] = _fitted_labels(fit, saved["label_digest"], labels)
    if saved["label_digest"] is None:
        parts["label"] = None
    return parts


def _fitted_labels(fit: Fitted, digest: str | None, labels: object) -> np.ndarray:
    """Each row's class. The fit's classes tell which label, if any, marked the unlabelled rows."""
    classes = fit.classes or ()
    values = one_per_row(labels, fit.n_rows, "labels")
    if values.dtype.kind in "mM" and classes and type(classes[0]) is int:
        values = values.astype(object)  # release 0.1.0 named such classes by their nanoseconds
    names, codes = as_labels(values, fit.n_rows)
    for n_classes in (len(names), len(names) - 1):
        label = recoded(codes, names, classes[:n_classes])
        all_named = len(set(names) & set(classes[:n_classes])) == n_classes
        if all_named and digest == (_digest(label) if n_classes else None):
            return label
    raise ValueError(f"labels are not what was fitted, row for row. {_IN_ORDER}")


def _own_model(
    fit: Fitted, saved: SavedModel, model: ModelFn, x: object, extras: dict[str, object]
) -> dict[str, Any]:
    if not callable(model):
        raise TypeError(f"model must be the NumPyro function {saved.name}, not {model!r:.60}.")
    if x is None:
        rows = saved.made_up_rows()
    else:
        rows = np.array(fit.density.columns.read(x).values, dtype=float)
        rows = rows.reshape(len(rows), *saved.shape[1:])
    rows.flags.writeable = False
    forms = list(model.candidates(fit.data)) if isinstance(model, models.Model) else [model]
    guide = fit.declaration.guide
    if saved.is_of_format_1:
        forms = [format_1.as_fitted(form, guide) for form in forms]
    given = _own_extras(fit, rows, extras)
    for form in forms:
        if not isinstance(form, models.Model):
            try:
                form = saved.canonical(form, rows, given, fit.n_components)
            except Exception as error:
                difference: str | None = f"it fails with {error!r:.200}"
                continue
            rows = form.x
        if not (difference := saved.difference(form, rows, guide)):
            if saved.is_of_format_1:
                format_1.warn_if_out_of_bounds(form, rows, guide)
            return {"function": form, "x": rows}
    lacking = ["x"] * (x is None) + [n for n in fit.density.extras.names if n not in given]
    advice = "Or x is not what was fitted."
    if lacking:
        arguments = ", ".join(f"{name}=..." for name in lacking)
        advice = f"If it computes anything from all the rows, pass them too: {arguments}"
    raise ValueError(
        f"This is not the model that was fitted, {saved.name!r}: {difference}. {advice}"
    )


def _with_programs(fit: _Record) -> _Record:
    """Give a family that only the model can score the model that was handed back."""
    declaration = fit.declaration
    family = declaration.guide.observation
    if not isinstance(family, Differentiates):
        return fit
    programs = Programs(declaration.function, declaration.x, family.noise is not None, None)
    guide = replace(declaration.guide, observation=family.with_programs(programs))
    vars(declaration)["guide"] = guide
    predictive = required(fit.density.family, Differentiates, "This").with_programs(programs)
    return replace(fit, density=replace(fit.density, family=predictive))


def _own_extras(fit: Fitted, rows: np.ndarray, extras: dict[str, object]) -> Arrays:
    """Those that were handed back, as the model takes them."""
    given = {name: values for name, values in extras.items() if values is not None}
    record = fit.density.extras
    if "covariates" not in given:
        record = replace(record, design=None)
    table = Table(rows.reshape(len(rows), -1), fit.columns, rows.ndim == 1)
    return record.as_given(record.read(None, table, given))


def _built_in_model(fit: Fitted, saved: models.Model, model: ModelFn | None) -> dict[str, Any]:
    """The stub that a built-in model runs on, if this release still gives it the saved prior."""
    forms = model.candidates(fit.data) if isinstance(model, models.Model) else ()
    if model is not None and repr(saved) not in map(repr, forms):
        raise ValueError(f"The file holds its own model, {saved}; leave model= out.")
    stub = fit.data.centre[None]
    if isinstance(fit.declaration.guide.observation, Differentiates):
        return {"x": stub}
    confirmed = Reading(saved, stub, fit.n_components).confirm(fit.declaration.guide)
    return {} if confirmed is None else {"x": stub}
