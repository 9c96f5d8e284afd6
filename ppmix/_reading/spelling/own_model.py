"""A user's model, made canonical."""

from collections.abc import Callable, Mapping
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
            sites = survey(self._call, self.rows, k)
            source = None if is_canonical(sites) else source_of(self._call, self.rows, k, sites)
            if not self._call.takes_k:
                self.written_k = size_of(sites)
            self._k = self.written_k or k
            if source is not None:
                self._read(*staged(source, len(x)))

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

    def __call__(self, x: Array, k: int, **extras: Array) -> None:
        self.check_k(k)
        if self._method is None and x is self.x:
            self._call(self.rows, k)
            return
        name, mixture = self._as_written(k) if self._method is None else self._staged(x, k, extras)
        numpyro.sample(name, mixture, obs=x.reshape(len(x), *mixture.event_shape))

    def extras_for(self, x: Array, given: Rows) -> dict[str, np.ndarray]:
        """Everything that these rows must bring: their `given` extras, and its own for them."""
        is_used = self._needs | (set(self.rows) if self.own else set())
        for name in sorted(is_used - {"x", *self.own, *given}):
            raise ValueError(f"The model needs {name!r}: pass {name}=, one for each row.")
        if "groups" in is_used and (unseen := np.flatnonzero(np.asarray(given["groups"]) < 0)).size:
            raise ValueError(
                f"The group of row {unseen[0]} was not fitted, so the model has no parameters for "
                "it. Pass groups= that the fit has seen."
            )
        if not self.own:
            return dict(given)
        rows = {"x": x, **given}
        rows = {n: np.reshape(rows[n], (len(x), *a.shape[1:])) for n, a in self.rows.items()}
        if all(np.array_equal(rows[n], a, equal_nan=True) for n, a in self.rows.items()):
            return {**given, **self.own}
        if not self._is_closed:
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
        for lacking in sorted(self._needs - set(extras)):
            needs = f"The model needs {lacking!r}: pass {lacking}=, one for each row."
            raise ValueError(_CLOSED if lacking in self.own else needs)
        return name, RowMixture(likelihood, values, {name: extras[name] for name in self._needs})

    def _stage(self, k: int) -> _Stage:
        """A traced program has its precision built in, so the caller's has its own."""
        assert self._method is not None
        is_double = jax.config.jax_enable_x64
        if (k, is_double) not in self._stages:
            with scoped():
                source = source_of(self._call, self.rows, k, survey(self._call, self.rows, k))
                with jax.enable_x64(is_double):
                    likelihood = restaged(source, self._method, self.own, len(self.x))
            self._stages[k, is_double] = _Stage(likelihood, same_family(likelihood))
        return self._stages[k, is_double]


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
