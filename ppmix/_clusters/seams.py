"""Which pairs of components look like tiles of one shape, and not like two things."""

from typing import NamedTuple

import numpy as np

from ppmix._clusters.pairs import Pairs

# Two uniform pieces that touch have this separation, whatever their lengths and their angle.
TOUCHING = np.sqrt(3)
# Below this separation one component runs through the other, and does not end at it.
CROSSING = 1.0
_BLENDED = -1.15  # the overlap of like Gaussians 3 sd apart, as the tiles of a flat region are
_LEVEL = 0.5  # the step between tiles of one ridge
_STEP_ERROR = 3.0  # what chance adds to that step, times the square root of the rows
_FULL_TURN = 0.3  # from this turn on, two tiles are as unlike as those of a bend
_SEPARATION_ERROR = 0.5  # relative, times the square root of the rows
_LONGEST_GAP = 20  # the rows that a stretch of a curve may lack by chance
_NEARLY = 1.1  # a neighbour this much further than the second nearest is as near


class Seams(NamedTuple):
    """(K, K) symmetric tables."""

    blended: np.ndarray  # they share many of their rows
    touching: np.ndarray  # they end at each other, at one height
    chained: np.ndarray  # they do so but for a gap and a step that chance explains
    gap: np.ndarray  # the rows that would fill the space between them


def find_seams(pairs: Pairs, counts: np.ndarray) -> Seams:
    """The seams between components that hold (K,) `counts` rows."""
    held = np.maximum(counts, 1)
    rows = 2 / np.add.outer(1 / held, 1 / held)
    occupied = counts >= 1
    facing = (pairs.separation > CROSSING) & np.outer(occupied, occupied)
    sloping = facing & (pairs.step <= _LEVEL + _STEP_ERROR / np.sqrt(rows))
    direct = ~_screened(pairs)

    # A fit parts the rows at their widest gaps, and a gap of g rows adds g / rows to the ratio.
    excess = pairs.separation / TOUCHING - 1
    error = _SEPARATION_ERROR / np.sqrt(rows)
    longest = _LONGEST_GAP / rows

    # A tile of a curve has two neighbours. Any further one belongs to another arm.
    distance = np.where(sloping, pairs.separation, np.inf)
    second = np.sort(distance, axis=1)[:, :2].max(1)
    neighbours = distance <= _NEARLY * np.minimum.outer(second, second)

    # Like components in a flat region widen until they blend, so a gap between them is real.
    # Only where the tiles turn, here or at the next seam, can the fit not close it.
    own_seams = sloping & (distance <= second[:, None]) & (excess <= longest)
    turn = np.where(own_seams, pairs.turn, 0).max(1)
    bend = np.minimum(np.maximum(pairs.turn, np.maximum.outer(turn, turn)) / _FULL_TURN, 1)

    touches = excess <= bend * error
    nearly_touches = neighbours & (excess <= bend * (error + longest))
    return Seams(
        blended=pairs.overlap >= _BLENDED,
        touching=direct & sloping & touches & (pairs.step <= _LEVEL),
        chained=direct & sloping & (touches | nearly_touches),
        gap=excess * rows,
    )


def _screened(pairs: Pairs) -> np.ndarray:
    """(K, K) whether a third component, higher than both, is nearer to each than the other is."""
    screened = np.zeros(pairs.separation.shape, bool)
    for peak, separation in zip(pairs.peak, pairs.separation):
        to_lower = np.where(pairs.peak < peak, separation, np.inf)
        screened |= np.maximum.outer(to_lower, to_lower) < pairs.separation
    return screened
