"""Which arguments a user's model names."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from inspect import Parameter, signature
from typing import Any, Self

from ppmix._reading.tracing import ModelFn
from ppmix.data.extras import NAMES

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_FORM = "model(x, n_components, covariates, errors, groups), with x and any of the others"


@dataclass(frozen=True)
class Call:
    """A user's function, called with the arguments that it names."""

    function: ModelFn
    takes_k: bool
    k_name: str | None  # None passes it second
    has_default_k: bool  # so that argument may be something other than K

    @classmethod
    def of(cls, function: ModelFn, given: Collection[str]) -> Self:
        """`given` names the rows' extras. K is `n_components`, or else the next argument."""
        parameters = list(signature(function).parameters.values())
        if not parameters or parameters[0].name in NAMES:
            raise TypeError(f"The model's first argument must be the rows. Write {_FORM}.")
        first, *rest = parameters
        named = {parameter.name: parameter for parameter in rest}
        if unnamed := [name for name in given if name not in named]:
            raise TypeError(
                f"{unnamed[0]}= was given, but the model has no argument {unnamed[0]!r}. Add it, "
                f"as in model(x, n_components, {unnamed[0]}), or leave {unnamed[0]}= out."
            )
        k = _k_among(parameters)
        for name, parameter in named.items():
            is_needed = parameter.default is Parameter.empty and not _is_variadic(parameter)
            if not is_needed or parameter is k or name in given:
                continue
            if name in NAMES:
                raise TypeError(f"The model needs {name!r}: pass {name}=, one for each row.")
            raise TypeError(
                f"The model needs the argument {name!r}, which ppmix does not have. Bind it with "
                f"functools.partial, or write {_FORM}."
            )
        if k is None:
            return cls(function, takes_k=False, k_name=None, has_default_k=False)
        is_second = k is first or (k is rest[0] and k.kind is not k.KEYWORD_ONLY)
        return cls(function, True, None if is_second else k.name, k.default is not k.empty)

    def __call__(self, rows: Mapping[str, Any], k: int) -> None:
        """`rows` holds "x" and the extras."""
        extras = {name: values for name, values in rows.items() if name != "x"}
        if not self.takes_k:
            self.function(rows["x"], **extras)
        elif self.k_name is None:
            self.function(rows["x"], k, **extras)
        else:
            self.function(rows["x"], **extras, **{self.k_name: k})


def _k_among(parameters: list[Parameter]) -> Parameter | None:
    first, *rest = parameters
    if first.kind is first.VAR_POSITIONAL:
        return first
    for parameter in rest:
        # `partial(model, n_components=3)` writes K in.
        is_bound = parameter.kind is parameter.KEYWORD_ONLY and isinstance(parameter.default, int)
        if parameter.name == "n_components" and not is_bound:
            return parameter
    for parameter in rest:
        if parameter.kind in (*_POSITIONAL, Parameter.VAR_POSITIONAL):
            if parameter.name in NAMES:
                continue
            default = parameter.default
            is_count = default is Parameter.empty or default is None or type(default) is int
            return parameter if is_count else None
    return None


def _is_variadic(parameter: Parameter) -> bool:
    return parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
