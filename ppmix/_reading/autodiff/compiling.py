"""Compile small programs quickly, and each only once."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from hashlib import sha256
from typing import Any

import jax

from ppmix._util.isolation import scoped

# Every core has a chunk of its own, so handing part of one to another only delays it.
_THOROUGH: dict[str, Any] = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
# Such a program runs half as fast, and compiles two to four times faster.
QUICK = _THOROUGH | {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):
    QUICK |= {"xla_cpu_use_fusion_emitters": False, "xla_cpu_parallel_codegen_split_count": 1}


@dataclass(frozen=True)
class _Source:
    """A lowered function. Its text holds every constant, so an edited model compiles again."""

    digest: bytes
    quick: bool
    lowered: list[Any] = field(compare=False)  # taken out, so that the cache keeps no rows alive


def compiled(function: Callable[..., Any], *example: Any, quick: bool = True) -> Callable[..., Any]:
    """The function for arguments like these. Call it under `jax_settings`."""
    with scoped():
        lowered = jax.jit(function, keep_unused=True).lower(*example)
        text = f"{lowered.as_text()}{lowered.in_tree}{lowered.out_tree}"
        return _compile(_Source(sha256(text.encode()).digest(), quick, [lowered]))


@lru_cache(maxsize=128)
def _compile(source: _Source) -> Callable[..., Any]:
    is_quick = source.quick and jax.default_backend() == "cpu"
    return source.lowered.pop().compile(QUICK if is_quick else _THOROUGH)
