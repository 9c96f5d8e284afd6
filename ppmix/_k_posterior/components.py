"""What the chains need of a prior under which the components are independent and alike."""

from typing import NamedTuple, Protocol, Self

import numpy as np


class Clusters(NamedTuple):
    """The components of all the chains, end to end."""

    chain: np.ndarray  # (B,)
    member: np.ndarray  # (B, N) whether each row belongs to it
    kind: np.ndarray  # (B,) which of the fit's components it takes its narrowing from
    theta: np.ndarray  # (B, P) its parameters; P is 0 where they are integrated out

    @property
    def counts(self) -> np.ndarray:
        return self.member.sum(1)

    def take(self, index: np.ndarray) -> "Clusters":
        return Clusters(*(field[index] for field in self))

    def joined(self, *others: Self) -> "Clusters":
        return Clusters(*map(np.concatenate, zip(self, *others)))


class ComponentSampler(Protocol):
    """It holds each chain's values of whatever the components share."""

    #: P, and the number of kinds.
    n_parameters: int
    n_kinds: int
    #: About how many seconds a sweep takes for each cluster. It sets the length of a run.
    cost: float

    def propose(self, clusters: Clusters, is_new: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """theta, drawn from some q(theta | rows) where `is_new`; and its (B,) log weight,

        ln p(theta) p(rows | theta) / q(theta | rows)
        """

    def step(self, clusters: Clusters, is_warming: bool) -> np.ndarray:
        """theta after a Markov step given the assignments. What is shared takes one too."""

    def from_prior(self, chain: np.ndarray, kind: np.ndarray) -> np.ndarray:
        """theta for components without rows."""

    def log_densities(self, clusters: Clusters) -> np.ndarray:
        """(B, N) ln p(row | theta). Parameters that are integrated out are drawn for this."""
