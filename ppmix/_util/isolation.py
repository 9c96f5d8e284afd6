"""Keep ppmix and the program around it out of each other's JAX, NumPyro and BLAS settings."""

import os
import sys
import threading
from collections import UserList
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from typing import Any

import jax
from numpyro.distributions import Distribution
from numpyro.primitives import _PYRO_STACK, Messenger
from threadpoolctl import ThreadpoolController

from ppmix._util.forks import lost_jax

# Each of these modules has its own name for NumPyro's one list of active handlers.
_STACK_HOLDERS = (
    "numpyro.primitives",
    "numpyro.handlers",
    "numpyro.contrib.control_flow.cond",
    "numpyro.contrib.control_flow.scan",
)


@contextmanager
def jax_settings() -> Iterator[None]:
    """Float64 and JAX's defaults, outside any trace of the caller's. All are the thread's own."""
    with (
        jax.core.eval_context(),
        jax.enable_x64(True),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.threefry_partitionable(True),
        jax.transfer_guard("allow"),
        jax.disable_jit(False),
        jax.check_tracer_leaks(False),
        # Padding, missing cells and rejected steps are NaN or infinite by design.
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.no_tracing(lost_jax()),
    ):
        try:
            yield
        except RuntimeError as error:
            if lost_jax() and "no_tracing" in str(error):
                raise RuntimeError(
                    "This needs JAX to compile, which hangs in a process forked after JAX has "
                    "started. Start the workers with multiprocessing.get_context('spawn')."
                ) from error
            raise


@contextmanager
def scoped() -> Iterator[None]:
    """For running a model: `jax_settings`, and none of the handlers that are active outside.

    NumPyro's checks of arguments are off, as each would be compiled; `_reading.validity` has ours.
    """
    with jax_settings(), _numpyro_by_thread:
        outer = _thread.handlers
        _thread.handlers = []
        try:
            yield
        finally:
            _thread.handlers = outer


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """A context for the pass, which fills every core: BLAS's own threads would spin on them."""
    # Some libraries have one limit for the process, and others one for each thread.
    with _process_blas_limit, _blas().limit(limits=1):
        yield


class _Shared:
    """A change to the whole process, which the first thread in makes and the last out undoes."""

    def __init__(self, change: Callable[[], AbstractContextManager[None]]) -> None:
        self._change = change
        self._undo = ExitStack()
        self._n_inside = 0
        self._new_lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._new_lock)

    def _new_lock(self) -> None:
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        with self._lock:
            if self._n_inside == 0:
                self._undo.enter_context(self._change())
            self._n_inside += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._n_inside -= 1
            if self._n_inside == 0:
                self._undo.close()


class _Thread(threading.local):
    handlers: list[Messenger] | None = None  # None outside `scoped`


class _Handlers(UserList[Messenger]):
    """The thread's own handlers inside `scoped`, and NumPyro's everywhere else."""

    def __init__(self) -> None:
        """It holds no list of its own."""

    @property
    def data(self) -> list[Messenger]:  # type: ignore[override]
        return _PYRO_STACK if _thread.handlers is None else _thread.handlers

    def __getitem__(self, index: Any) -> Any:
        return self.data[index]

    def __reversed__(self) -> Iterator[Messenger]:
        return reversed(self.data)


class _Validation:
    """The default of `validate_args`: off inside `scoped`, and as it was everywhere else."""

    def __init__(self, outside: bool) -> None:
        self.outside = outside

    def __get__(self, distribution: object, kind: type) -> bool:
        return self.outside and _thread.handlers is None


@contextmanager
def _route_numpyro() -> Iterator[None]:
    """NumPyro keeps one stack and one flag for all threads, so no lock of ours could guard them."""
    validation = _Validation(Distribution._validate_args)
    Distribution._validate_args = validation  # type: ignore[assignment]
    _set_stack(_Handlers())
    try:
        yield
    finally:
        _set_stack(_PYRO_STACK)
        # Another thread may have set the flag in the meantime.
        if vars(Distribution)["_validate_args"] is validation:
            Distribution._validate_args = validation.outside


def _set_stack(stack: list[Messenger] | _Handlers) -> None:
    for name in _STACK_HOLDERS:
        if name in sys.modules:
            vars(sys.modules[name])["_PYRO_STACK"] = stack


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def _limit_process_blas() -> Iterator[None]:
    """From a passing thread, so that a limit for each thread stays on none of the caller's."""
    limits = []
    _in_passing(lambda: limits.append(_blas().limit(limits=1)))
    try:
        yield
    finally:
        _in_passing(limits[0].restore_original_limits)


def _in_passing(work: Callable[[], None]) -> None:
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


_thread = _Thread()
_numpyro_by_thread = _Shared(_route_numpyro)
_process_blas_limit = _Shared(_limit_process_blas)
