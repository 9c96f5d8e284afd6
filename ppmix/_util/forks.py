"""Whether this process was forked from one in which JAX had started.

XLA's threads do not survive a fork, so compiling anything there waits for ever. This module is
imported with the package, to see every fork, and so must not import JAX.
"""

import os
import sys


def _has_jax_started() -> bool:
    bridge = sys.modules.get("jax._src.xla_bridge")
    return bool(getattr(bridge, "_backends", None))


def _is_forked_worker() -> bool:
    workers = sys.modules.get("multiprocessing")
    if workers is None or workers.parent_process() is None:
        return False
    return workers.get_start_method(allow_none=True) == "fork"


def _after_fork() -> None:
    global _lost_jax
    _lost_jax = _has_jax_started()


def lost_jax() -> bool:
    """Whether JAX can no longer compile here."""
    return _lost_jax


# A worker may be the first to import ppmix.
_lost_jax = _is_forked_worker() and _has_jax_started()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
