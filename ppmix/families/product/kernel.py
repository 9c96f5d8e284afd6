"""The arithmetic of a product on one chunk: its parts' log densities add.

Each part finds its own cells among the chunk's extras, where `Product.encoded` has put them.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from ppmix.families.discrete import Discrete
from ppmix.families.records import AMOUNTS, Array, Chunk, Kernel, Namespace

#: The name of the amounts' errors among the extras.
AMOUNT_ERRORS = "errors of amounts"
#: That of what a row's log density has more than that of its amounts.
LOG_SLOPE = "log slope"


class Terms(NamedTuple):
    numeric: Any  # those of the numeric kernel
    discrete: Any  # each part's coefficients; for a predictive density, the terms of all


@dataclass(frozen=True)
class ProductKernel:
    numeric: Kernel | None
    discrete: tuple[Discrete, ...]
    predictive: bool
    n_amounts: int
    sums_weights = False

    def score(self, xp: Namespace, terms: Terms, chunk: Chunk, offset: Array) -> tuple[Array, Any]:
        scored = None
        if self.numeric is not None:
            logits, scored = self.numeric.score(xp, terms.numeric, _of_amounts(chunk), offset)
            if LOG_SLOPE in chunk.extras:
                logits = logits + chunk.extras[LOG_SLOPE]
        else:
            logits = offset if terms.discrete else offset + xp.zeros_like(chunk.weight)
        # At a start the assignments are given, and the discrete parts have no terms.
        for part in self.discrete if terms.discrete else ():
            if self.predictive:
                logits = logits + part.log_predictive(xp, terms.discrete, chunk)
            else:
                logits = logits + part.log_density(xp, terms.discrete[part.role], chunk)
        return logits, scored

    def sums(self, xp: Namespace, scored: Any, chunk: Chunk, weight: Array) -> tuple[Any, Any]:
        discrete = {part.role: part.accumulate(xp, chunk, weight) for part in self.discrete}
        if self.numeric is None:
            return None, discrete
        return self.numeric.sums(xp, scored, _of_amounts(chunk), weight), discrete

    def scratch(self, k: int, d: int, n_holes: int) -> int:
        own = 2 * k if self.numeric is None else self.numeric.scratch(k, self.n_amounts, n_holes)
        # A chunk whose rows share one sweep of the matrices must stay whole.
        return own and own + min(sum(part.n_features for part in self.discrete), 12 * d)


def _of_amounts(chunk: Chunk) -> Chunk:
    extras = chunk.extras
    if AMOUNT_ERRORS in extras:
        extras = extras | {"errors": extras[AMOUNT_ERRORS]}
    return chunk._replace(x=extras[AMOUNTS], extras=extras)
