"""A user's factor in a saved file: what it answered, and the state that its class can take back."""

import sys
from collections import namedtuple
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import numpy as np

from ppmix.guides import Factor
from ppmix.guides.factor import FACTORS

_PROPERTIES = ("route", "error", "is_proper", "is_point", "is_exchangeable", "n_learned", "n_tied")


@dataclass(frozen=True, eq=False, kw_only=True)
class SavedFactor(Factor):
    """Stands in for a class that is not registered. It answers as that did, but cannot draw."""

    roles: tuple[str, ...]  # type: ignore[misc]
    name: str
    answers: dict[str, Any]
    state: dict[str, Any] | None  # the factor's fields; None if a file could not hold them
    q_fields: tuple[str, ...] | None  # where `q` is a named tuple of the user's, stored plain

    @classmethod
    def of(
        cls, factor: Factor, state: dict[str, Any] | None, q_fields: tuple[str, ...] | None
    ) -> Self:
        answers = {name: getattr(factor, name)() for name in ("expected", "values", "params")}
        answers |= {name: getattr(factor, name) for name in _PROPERTIES}
        return cls(
            roles=tuple(factor.roles),
            sites=factor.sites,
            name=type(factor).__name__,
            answers=answers | {"penalty": float(factor.penalty())},
            state=state,
            q_fields=q_fields,
        )

    def resolved(self) -> Factor:
        """The factor itself, if a registered class of that name gives the same answers."""
        if self.state is None:
            return self
        for kind in FACTORS:
            # A class that has changed may fail in any way, which leaves the stand-in.
            with suppress(Exception):
                if kind.__name__ == self.name and self._agrees(factor := self._rebuilt(kind)):
                    return factor
        return self

    def _rebuilt(self, kind: type[Factor]) -> Factor:
        state = dict(self.state or {})
        if self.q_fields is not None:
            state["q"] = _named_tuple(kind, self.q_fields)._make(state["q"])
        return kind(**state)

    def _agrees(self, factor: Factor) -> bool:
        now = factor.expected() | {"penalty": factor.penalty()}
        then = self.expected() | {"penalty": self.penalty()}
        return all(v is None or np.allclose(now[name], v, 1e-8, 0) for name, v in then.items())

    @classmethod
    def recognise(cls, trace: object) -> None:
        """No model is read as this factor."""

    def posterior(self, stats: object) -> NoReturn:
        self.sample()

    def sample(self) -> NoReturn:
        raise ValueError(
            f"The guide of this fit needs the factor {self.name}. "
            + (
                "Register that class, as it was when fitting, before ppmix.load."
                if self.state is not None
                else "A file cannot hold all of its fields, so pickle the fit instead."
            )
        )

    def expected(self) -> dict[str, Any]:
        return self.answers["expected"]

    def values(self) -> dict[str, np.ndarray]:
        return self.answers["values"]

    def params(self) -> dict[str, np.ndarray]:
        return self.answers["params"]

    def penalty(self) -> float:
        return self.answers["penalty"]

    route = property(lambda self: self.answers["route"])
    error = property(lambda self: self.answers["error"])
    is_proper = property(lambda self: self.answers["is_proper"])
    is_point = property(lambda self: self.answers["is_point"])
    is_exchangeable = property(lambda self: self.answers["is_exchangeable"])
    n_learned = property(lambda self: self.answers["n_learned"])
    n_tied = property(lambda self: self.answers["n_tied"])


def _named_tuple(kind: type[Factor], names: tuple[str, ...]) -> Any:
    """The named tuple with these fields that is defined beside a factor, or else a new one."""
    for found in vars(sys.modules.get(kind.__module__, kind)).values():
        is_tuple = isinstance(found, type) and issubclass(found, tuple)
        if is_tuple and getattr(found, "_fields", None) == names:
            return found
    return namedtuple("Q", names)  # type: ignore[misc]
