"""What a row may bring besides its cells: covariates, known errors and a group.

`Rows.extras` holds them by name, in one form each:

    covariates  (N, p)
    errors      (N, d) standard deviations or (N, d, d) covariances; 0 beside a missing cell
    groups      (N,) the number of each row's group; -1 for one that the fit has not seen
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ppmix.data.covariates import Design
from ppmix.data.errors import as_errors
from ppmix.data.frames import check_index, only_column
from ppmix.data.table import Names, Table, as_labels

NAMES = ("covariates", "errors", "groups")
Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Extras:
    """What a fit remembers of its rows' extras."""

    shapes: tuple[tuple[str, tuple[int, ...]], ...] = ()  # of one row's entry, as it was given
    design: Design | None = None
    covariate_names: Names = None  # of the columns of the design's matrix
    error_names: Names = None
    groups: tuple[Hashable, ...] = ()
    group_name: str | None = None  # of the column that held them

    @classmethod
    def fitted(cls, x: Any, table: Table, given: Mapping[str, Any]) -> tuple[Self, Arrays]:
        """The record of the arguments of `fit` that are not None, and their checked arrays."""
        given = _checked(x, given)
        n = len(table.values)
        record = cls()
        arrays = {}
        shapes = {}
        if "covariates" in given:
            design, covariates = Design.of(given["covariates"], n)
            record = replace(record, covariate_names=covariates.names, design=design)
            arrays["covariates"] = covariates.values
            shapes["covariates"] = () if covariates.is_vector else covariates.values.shape[1:]
        if "errors" in given:
            errors = as_errors(given["errors"], x, table, None)
            record = replace(record, error_names=errors.names)
            arrays["errors"] = errors.values
            shapes["errors"] = () if errors.is_vector else errors.values.shape[1:]
        if "groups" in given:
            names, arrays["groups"] = _groups(given["groups"], n)
            column = getattr(given["groups"], "name", None)
            record = replace(
                record, groups=tuple(names), group_name=str(column) if column else None
            )
            shapes["groups"] = ()
        return replace(record, shapes=tuple(shapes.items())), arrays

    @property
    def names(self) -> tuple[str, ...]:
        """Which of the three the fit had."""
        return tuple(name for name, _ in self.shapes)

    @property
    def n_covariates(self) -> int:
        return int(np.prod(dict(self.shapes).get("covariates", 0)))

    @property
    def of_groups(self) -> "Extras":
        """That of a fit with these groups and nothing else."""
        return Extras((("groups", ()),), groups=self.groups, group_name=self.group_name)

    def read(self, x: Any, table: Table, given: Mapping[str, Any]) -> Arrays:
        """Those of new rows. Errors and groups may be left out."""
        given = _checked(x, given)
        n = len(table.values)
        if unfitted := [name for name in given if name not in self.names]:
            raise ValueError(f"The fit was made without {unfitted[0]}=, so it cannot use them.")
        arrays = {}
        if self.design is not None:
            arrays["covariates"] = self.design.read(given.get("covariates"), n)
        if "errors" in given:
            arrays["errors"] = as_errors(given["errors"], x, table, self.error_names).values
        if "groups" in given:
            names, codes = _groups(given["groups"], n)
            known = {name: code for code, name in enumerate(self.groups)}
            arrays["groups"] = np.array([known.get(name, -1) for name in names], np.int32)[codes]
        return arrays

    def as_given(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        """With (n,) in place of (n, 1) for those that were given so. They may be traced."""
        vectors = [name for name, shape in self.shapes if not shape]
        return {
            name: values.reshape(len(values)) if name in vectors else values
            for name, values in arrays.items()
        }


NO_EXTRAS = Extras()


def _checked(x: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    if unknown := [name for name in given if name not in NAMES]:
        raise TypeError(f"Unexpected argument {unknown[0]!r}; rows may have {', '.join(NAMES)}.")
    given = {name: values for name, values in given.items() if values is not None}
    for name, values in given.items():
        if isinstance(values, str):
            raise TypeError(
                f"{name} needs a value for each row, such as frame[{values!r}], not a name."
            )
    if given:
        check_index({"x": x} | given)
    if "groups" in given:
        given["groups"] = only_column(given["groups"])
    return given


def _groups(given: Any, n: int) -> tuple[list[Hashable], np.ndarray]:
    names, codes = as_labels(given, n, "groups")
    if codes.min() < 0:
        column = "" if getattr(given, "name", None) is None else f", column {given.name!r}"
        raise ValueError(
            f"groups is missing in row {codes.argmin()}{column}. Drop such rows, or give them a "
            "group of their own."
        )
    return names, codes
