"""Find the flags that exclude each other, and so are the indicators of one category."""

import numpy as np
from scipy.special import gammaln

# With the number of flags, the odds against a flag's avoiding a group by chance.
_ODDS = 200


def exclusive_groups(both: np.ndarray, n_on: np.ndarray, n_seen: np.ndarray) -> list[np.ndarray]:
    """Sets of flags of which no row has two on, where chance does not explain that.

    Args:
        both: (B, B) whether any row has both flags on.
        n_on, n_seen: (B,) the rows that have each flag on, and that have it at all.
    """
    apart = ~both
    np.fill_diagonal(apart, False)
    least = np.log(_ODDS * len(both))

    def surprise(group: np.ndarray) -> np.ndarray:
        return _surprise(n_on[group] / n_seen[group], n_seen[group].min())

    groups = []
    is_free = np.ones(len(both), bool)
    for clique in sorted(_cliques(apart), key=lambda group: -surprise(group).sum()):
        group = clique[is_free[clique]]
        while len(group) > 1 and (nats := surprise(group)).min() < least:
            group = np.delete(group, nats.argmin())
        if len(group) > 1:
            groups.append(group)
            is_free[group] = False
    return groups


def _cliques(apart: np.ndarray) -> list[np.ndarray]:
    """From each flag, those that join it one by one: the next columns first, then the earlier."""
    flags = np.flatnonzero(apart.any(1))
    apart = apart[np.ix_(flags, flags)]
    seeds = np.arange(len(flags))
    members = np.eye(len(flags), dtype=bool)
    may_join = apart.copy()
    for step in range(1, len(flags)):
        other = (seeds + step) % len(flags)
        joins = may_join[seeds, other]
        members[seeds[joins], other[joins]] = True
        may_join[joins] &= apart[other[joins]]
    return [flags[row] for row in np.unique(members, axis=0)[::-1]] if flags.size else []


def _surprise(share: np.ndarray, n: float) -> np.ndarray:
    """(m,) -ln of the chance that each flag's rows avoid those of the others, among n rows.

    With `free` rows left by the others, that chance is C(free, on) / C(n, on).
    """
    on = share * n
    spare = n * max(1 - share.sum(), 0)
    return gammaln(n + 1) - gammaln(n - on + 1) - gammaln(spare + on + 1) + gammaln(spare + 1)
