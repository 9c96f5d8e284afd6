"""The columns that hold the rows' covariates, known errors and groups."""

from argparse import Namespace
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import narwhals.stable.v2 as nw
import numpy as np

from ppmix.cli import levels
from ppmix.cli.choosing import Choice, numbers
from ppmix.cli.sheet import Column, Sheet
from ppmix.data.covariates import Design
from ppmix.data.levels import are_codes, are_identifiers, misread

if TYPE_CHECKING:
    from ppmix.result import Fit


@dataclass
class ExtraColumns:
    sheet: Sheet
    covariates: list[Column]
    errors: list[tuple[Column | None, Column]]  # what each is the error of, if that was said
    groups: Column | None
    notes: list[str] = field(default_factory=list)
    kinds: dict[Column, str] = field(default_factory=dict)  # of the covariates that were given one

    @classmethod
    def named(cls, sheet: Sheet, arguments: Namespace) -> Self:
        """Those that the options name."""
        errors = []
        for entry in sheet.entries(arguments.errors):
            owner, _, name = ("", "", entry) if sheet.find(entry) else entry.rpartition("=")
            errors.append((sheet.column(owner) if owner else None, sheet.column(name)))
        groups = sheet.column(arguments.groups) if arguments.groups else None
        return cls(sheet, sheet.columns_named(arguments.covariates), errors, groups)

    @classmethod
    def like(cls, fit: "Fit", sheet: Sheet, arguments: Namespace) -> Self:
        """Those that the options name, or else that have the names of the fitted ones."""
        own = cls.named(sheet, arguments)
        had = fit.density.extras
        if had.design is not None and not own.covariates:
            own.covariates = _found(sheet, had.design.names or ())
            if not own.covariates:
                names = list(had.design.names or range(len(had.design.levels)))
                raise ValueError(
                    f"The fit had the covariates {names}, which the file lacks. If they have "
                    "other names here, list those in that order with --covariates."
                )
        if "errors" in had.names and not own.errors:
            # An exact column has its own name in the place of its error's.
            pairs = zip(fit.columns or (), had.error_names or ())
            found = [_found(sheet, pair) for pair in pairs if pair[0] != pair[1]]
            own.errors = [(pair[0], pair[1]) for pair in found] if all(found) else []
            if not own.errors:
                own.notes.append("The fit had errors. Without --errors, these rows count as exact.")
        if "groups" in had.names and own.groups is None:
            own.groups = None if had.group_name is None else sheet.find(str(had.group_name))
            if own.groups is None:
                own.notes.append("The fit had groups. Without --groups, these rows' are unknown.")
        return own

    @property
    def roles(self) -> dict[Column, str]:
        roles = {column: "the errors" for _, column in self.errors}
        others = [(column, "a covariate") for column in self.covariates]
        for column, role in others + ([(self.groups, "the groups")] if self.groups else []):
            if column in roles:
                raise ValueError(f"Column {column.name!r} is given as {roles[column]} and {role}.")
            roles[column] = role
        return roles

    def take_kinds(self, kinds: dict[Column, str]) -> dict[Column, str]:
        """Keep those of the covariates, and return the others."""
        self.kinds = {column: kind for column, kind in kinds.items() if column in self.covariates}
        return {column: kind for column, kind in kinds.items() if column not in self.kinds}

    def read(self, chosen: Choice, fit: "Fit | None" = None) -> dict[str, Any]:
        """The keywords of `ppmix.fit`, or of this fit's methods."""
        extras: dict[str, Any] = {}
        if self.covariates:
            extras["covariates"] = self._covariates(
                None if fit is None else fit.density.extras.design
            )
        if self.errors:
            errors = self._errors(chosen)
            extras["errors"] = errors if fit is None else np.column_stack([*errors.values()])
        if self.groups:
            extras["groups"] = self._groups(self.groups, fit)
        return extras

    def _refuse(self, column: Column, wrong: np.ndarray, rule: str) -> None:
        """`wrong` has an entry for each filled row."""
        if wrong.any():
            row = np.flatnonzero(self.sheet.filled)[wrong.argmax()]
            raise ValueError(f"{self.sheet.describe(column, int(row))}, but {rule}.")

    def _covariates(self, design: Design | None) -> dict[Hashable, Any]:
        """By the file's names, or by those of a fit's `design`."""
        if design is None:
            return {column.name: self._covariate(column) for column in self.covariates}
        if len(self.covariates) != len(design.levels):
            raise ValueError(f"--covariates must name {len(design.levels)} columns, as in the fit.")
        names = design.names or range(len(design.levels))
        columns = [self.sheet.find(str(name)) for name in names]
        each = columns if set(columns) == set(self.covariates) else self.covariates
        return dict(zip(names, map(self._covariate_like, each, design.levels)))

    def _covariate(self, column: Column) -> Any:
        kind = self.kinds.get(column)
        if column.nested or kind in ("numeric", "count") or (column.is_typed and not kind):
            return self._covariate_like(column, None)
        text = levels.texts(self.sheet, column)
        is_declared = kind == "categorical" or column.is_category
        if not (is_declared or _are_levels(column, text)):
            return self._covariate_like(column, None)
        self._refuse(column, text == "", "every row needs each covariate")
        cells = levels.named(text, f"levels of {column.name!r}")
        self.notes.append(f"Covariate {column.name!r} has {len(cells.unique()):,} levels")
        return cells.dictionary_encode() if is_declared or column.is_numeric else cells

    def _covariate_like(self, column: Any, known: Sequence[Hashable] | None) -> Any:
        """Numbers, or else cells of the `known` levels."""
        if known is None:
            values = numbers(self.sheet, column)
            self._refuse(column, np.isnan(values), "every row needs each covariate")
            return values
        cells = levels.named_like(levels.texts(self.sheet, column), known)
        is_new = np.array([cell not in known for cell in cells])
        self._refuse(column, is_new, f"that covariate's levels are {list(known)!r:.200}")
        return cells

    def _errors(self, chosen: Choice) -> dict[str, np.ndarray]:
        """Standard deviations for each used column, under the names that `like` looks for."""
        paired = self._paired([column for column in chosen.used if column not in chosen.levels])
        are_distinct = len(set(paired.values())) == len(paired)
        errors: dict[str, np.ndarray] = {}
        for column, values in zip(chosen.used, chosen.x.T):
            if (error := paired.get(column)) is None:
                errors[column.name] = np.zeros(len(values))
                continue
            sds = numbers(self.sheet, error)
            rule = f"the error of {column.name!r} must be a number, 0 or more"
            self._refuse(error, ~(sds >= 0) & ~np.isnan(values), rule)
            errors[error.name if are_distinct else column.name] = sds
        return errors

    def _paired(self, measured: list[Column]) -> dict[Column, Column]:
        """The column of errors of each measured column that has one."""
        names = [column.name for column in measured]
        owners = [owner for owner, _ in self.errors if owner is not None]
        if not owners and len(self.errors) == len(measured):
            owners = measured
        if len(set(owners) & set(measured)) != len(self.errors):
            raise ValueError(
                f"--errors needs one column for each of {names}, in that order, or pairs such as "
                "COLUMN=ERROR for some of those."
            )
        paired = {owner: error for owner, (_, error) in zip(owners, self.errors)}
        listed = (f"{error.name!r} for {owner.name!r}" for owner, error in paired.items())
        self.notes.append(f"Errors: {', '.join(listed)}")
        return paired

    def _groups(self, column: Column, fit: "Fit | None") -> Any:
        text = levels.texts(self.sheet, column)
        self._refuse(column, text == "", "every row needs a group")
        if fit is None:
            names = levels.named(text, "groups")
            return nw.new_series(column.name, names, backend="pyarrow")
        known = fit.density.extras.groups
        groups = levels.named_like(text, known)
        if unseen := sorted(map(str, set(groups) - set(known))):
            self.notes.append(
                f"Groups that the fit has not seen, taken as unknown: {unseen!r:.200}"
            )
        return groups


def _are_levels(column: Column, text: np.ndarray) -> bool:
    """Whether cells that are not stored as numbers are names, codes among them."""
    distinct = set(text) - {""}
    if column.is_numeric:
        return are_codes(distinct) and not are_identifiers(len(distinct), len(text))
    return levels.as_booleans(text) is None and not misread(distinct, len(text))


def _found(sheet: Sheet, names: Sequence[Hashable]) -> list[Column]:
    """The columns of these names; none unless the file has them all."""
    columns = [column for name in names if (column := sheet.find(str(name)))]
    return columns if len(columns) == len(names) else []
