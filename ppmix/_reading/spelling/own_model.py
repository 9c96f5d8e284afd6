"""A user's model, made canonical."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from hashlib import sha256
from typing import Any, NamedTuple

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.primitives import Messenger

from ppmix._reading.spelling import new_rows
from ppmix._reading.spelling.form import is_canonical, size_of, survey
from ppmix._reading.spelling.likelihood import Arrays, Method, RowLikelihood
from ppmix._reading.spelling.row_mixture import RowMixture
from ppmix._reading.spelling.same_family import same_family
from ppmix._reading.spelling.signature import Call
from ppmix._reading.spelling.staging import Rows, restaged, run_prior, source_of, staged
from ppmix._reading.tracing import FormError, Message, ModelFn, is_likelihood
from ppmix._util.isolation import scoped
from ppmix.distributions import unwrap
from ppmix.families.records import Array

_CLOSED = (
    "The model uses an array with a value for each fitted row, which it closes over or makes from "
    "all the rows together, so it knows no other rows. To predict new ones, give the model an "
    "argument `covariates` for those values, and pass covariates= to fit and here."
)


class _Stage(NamedTuple):
    """The likelihood at one K and precision."""

    likelihood: RowLikelihood
    same_family: Callable[[Arrays], dist.Distribution] | None


class OwnModel:
    """`model(x, k, **extras)`, with one observed site whose distribution has `component_log_probs`.

    It runs on any rows, also under a JAX trace. The prior is always that of the fitted rows, and
    so is whatever else the function reduces them to. Without extras, x must be the fitted rows.

    Args:
        function: the user's.
        x: the fitted rows, (N,) or (N, d), as the function is to get them.
        extras: their covariates, errors and groups, likewise.
        k: a number of components that the function works for.

    Attributes:
        written_k: the K that is written in a function without `n_components`.
        own: further extras of the fitted rows, such as arrays that the function closes over.
    """

    def __init__(self, function: ModelFn, x: np.ndarray, extras: Rows, k: int) -> None:
        self.function = function
        self.rows = {name: _kept(values, name) for name, values in {"x": x, **extras}.items()}
        self.own: Rows = {}
        self.written_k: int | None = None
        self._call = Call.of(function, extras)
        self._method: Method | None = None  # None for a function that is canonical already
        self._stages: dict[tuple[int, bool], _Stage] = {}
        self._needs: set[str] = set()
        self._is_closed = False
        with scoped():
            if self._call.has_default_k and self._ignores_k():
                self._call = replace(self._call, takes_k=False)
            sites = survey(self._call, self.rows, k)
            source = None if is_canonical(sites) else source_of(self._call, self.rows, k, sites)
            if not self._call.takes_k:
                self.written_k = size_of(sites)
            self._k = self.written_k or k
            if source is not None:
                self._read(*staged(source, len(x)))

    def _ignores_k(self) -> bool:
        """As `model(x, spread=10)` does, whose second argument is no K."""
        try:
            written = size_of(survey(replace(self._call, takes_k=False), self.rows, 0))
            return size_of(survey(self._call, self.rows, written + 1)) == written
        except Exception:  # reading it with K reports any fault
            return False

    def _read(self, likelihood: RowLikelihood, own: Rows) -> None:
        self.own = own
        self._method = likelihood.method
        self._needs = likelihood.needs - {"x"}
        self._stages[self._k, True] = _Stage(likelihood, same_family(likelihood))
        self._is_closed = bool(own) and not new_rows.follows_rows(likelihood, self.rows, own)
        if self._is_closed:
            new_rows.refuse_lags(likelihood, self.rows, own)

    @property
    def x(self) -> np.ndarray:
        return self.rows["x"]

    @property
    def __name__(self) -> str:
        return getattr(self.function, "__name__", None) or repr(self.function)

    def __repr__(self) -> str:
        return self.__name__

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stages": {}}

    def check_k(self, k: int) -> None:
        if self.written_k not in (None, k):
            raise FormError(
                f"The model has {self.written_k} components written in it, not {k}. Leave "
                "n_components out, or make it an argument of the model."
            )

    def as_written(self, k: int) -> None:
        """Run the function itself on the fitted rows, with all of its sites."""
        self.check_k(k)
        self._call(self.rows, k)

    def __call__(self, x: Array, k: int, **extras: Array) -> None:
        self.check_k(k)
        if self._method is None and x is self.x:
            self._call(self.rows, k)
            return
        name, mixture = self._as_written(k) if self._method is None else self._staged(x, k, extras)
        numpyro.sample(name, mixture, obs=x.reshape(len(x), *mixture.event_shape))

    @property
    def fitted_extras(self) -> dict[str, np.ndarray]:
        """All those of the fitted rows, as `Rows` has them."""
        extras = {name: array for name, array in self.rows.items() if name != "x"}
        for name in extras.keys() - {"groups"}:
            extras[name] = extras[name][:, None] if extras[name].ndim == 1 else extras[name]
        return {**extras, **self.own}

    def holds(self, n: int, x: np.ndarray | None) -> bool:
        """Whether it has the extras of these n rows. Without their cells, it goes by n."""
        has_extras = all(self.is_fitted(name, self.rows[name]) for name in self.rows.keys() - {"x"})
        return n == len(self.x) and has_extras and (x is None or self.is_fitted("x", x))

    def is_fitted(self, name: str, values: np.ndarray) -> bool:
        """Whether these are the fitted rows' x, or the extra of this name."""
        return digest(values) == self.digests[name]

    @cached_property
    def digests(self) -> dict[str, str]:
        """Of the fitted rows. A saved fit sets them, since its model may run on made-up ones."""
        return {name: digest(values) for name, values in self.rows.items()}

    def extras_for(self, x: np.ndarray | None, given: Rows) -> dict[str, np.ndarray]:
        """All that some rows must bring: their `given` extras, and its own for them.

        `x` is None for rows that are to be drawn.
        """
        is_used = self._needs | (set(self.rows) if self.own else set())
        _require(is_used - {"x", *self.own}, given)
        if "groups" in is_used and (unseen := np.flatnonzero(given["groups"] < 0)).size:
            raise ValueError(
                f"The group of row {unseen[0]} was not fitted, so the model has no parameters for "
                "it. Pass groups= that the fit has seen."
            )
        if not self.own:
            return dict(given)
        if any(isinstance(values, jax.core.Tracer) for values in given.values()):
            raise ValueError(
                "The model applies NumPy to the rows' extras: pass them outside a jit."
            )
        rows = dict(given) if x is None else {"x": np.asarray(x), **given}
        if rows and all(self.is_fitted(name, values) for name, values in rows.items()):
            return {**given, **self.own}
        if rows and not self._is_closed:
            n = len(next(iter(rows.values())))
            rows = {"x": np.resize(self.x, (n, *self.x.shape[1:]))} | rows
            rows = {name: rows[name].reshape(n, *a.shape[1:]) for name, a in self.rows.items()}
            with scoped():
                likelihood = self._stage(self._k).likelihood
                if own := new_rows.of_new_rows(likelihood, self.rows, self.own, rows):
                    return {**given, **own}
        raise ValueError(_CLOSED)

    def _as_written(self, k: int) -> tuple[str, dist.Distribution]:
        with HiddenLikelihood(len(self.x)) as observed:
            self._call(self.rows, k)
        return observed["name"], unwrap(observed["fn"])

    def _staged(self, x: Array, k: int, extras: Mapping[str, Array]) -> tuple[str, Any]:
        likelihood, as_same_family = self._stage(k)
        name = likelihood.source.form.name
        values = run_prior(likelihood.source, likelihood.method.eagerly)
        if as_same_family is not None:
            return name, as_same_family(values)
        if not extras and len(x) == len(self.x):
            extras = {**self.rows, **self.own}
        _require(self._needs - set(self.own), extras)
        if self._needs - set(extras):
            raise ValueError(_CLOSED)
        return name, RowMixture(likelihood, values, {name: extras[name] for name in self._needs})

    def _stage(self, k: int) -> _Stage:
        """A traced program has its precision built in, so the caller's has its own."""
        assert self._method is not None
        is_double = jax.dtypes.canonicalize_dtype(float) == np.float64
        if (k, is_double) not in self._stages:
            with scoped():
                source = source_of(self._call, self.rows, k, survey(self._call, self.rows, k))
                with jax.enable_x64(is_double):
                    likelihood = restaged(source, self._method, self.own, len(self.x))
            self._stages[k, is_double] = _Stage(likelihood, same_family(likelihood))
        return self._stages[k, is_double]


def digest(values: np.ndarray) -> str:
    """Whatever their type, and whether one column is a vector."""
    cells = np.fmin(np.ascontiguousarray(values, "<f8"), np.inf) + 0.0  # one NaN and one zero
    return sha256(cells.data).hexdigest()


def _require(names: set[str], given: Mapping[str, Array]) -> None:
    if lacking := sorted(names - set(given)):
        raise ValueError(f"The model needs {lacking[0]!r}: pass {lacking[0]}=, one for each row.")


def _kept(values: np.ndarray, name: str) -> np.ndarray:
    """As they are now, whatever the caller or the model does to them later."""
    values = np.array(values, dtype=int if name == "groups" else float)
    values.flags.writeable = False
    return values


class HiddenLikelihood(Messenger):
    """Hide a model's observed site and the plate of its rows. The context is that site."""

    def __init__(self, n_rows: int) -> None:
        self.n_rows = n_rows
        self.observed: Message = {}
        super().__init__()

    def __enter__(self) -> Message:
        super().__enter__()
        return self.observed

    def process_message(self, msg: Message) -> None:
        if is_likelihood(msg):
            self.observed.update(msg)
            msg["stop"] = True
        elif msg["type"] == "plate" and msg["args"][0] == self.n_rows:
            msg["stop"] = True
