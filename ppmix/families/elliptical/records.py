"""What goes into the data pass for Gaussians and Student-t's, and what comes out of it.

Matrices are (K, B, b, b) blocks; see `ppmix._util.blocks`. Everything is in the data's units.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import zeta

from ppmix._util import blocks
from ppmix.families.records import Array, reordered


class Components(NamedTuple):
    """The expectations under a guide that the pass needs. A point estimate is its own."""

    weight: np.ndarray  # (K,) E weight
    log_weight: np.ndarray  # (K,) E ln weight
    mean: np.ndarray  # (K, d)
    precision: np.ndarray  # (K, B, b, b) E T
    log_det: np.ndarray  # (K,) E ln|T|
    excess: np.ndarray  # (K,) what the mean's uncertainty adds to a squared distance
    dof: Array = None  # (K,) of the Student-t that T's uncertainty makes of a Gaussian
    log_noise: Array = None  # E ln weight of the noise component
    shape: Array = None  # (K,) of the Gamma prior on the latent scales; None for Gaussians
    rate: Array = None  # (K,)
    slack: Array = None  # (K,) what uncertainty in that Gamma takes from each row's log density
    owner: Array = None  # (K,) as `AnyComponents` has it
    group_offset: Array = None  # (K, G) likewise
    # Of regressions on r whitened covariates u, whose `mean` is the one at u = 0:
    slopes: Array = None  # (K, d, r)
    leverage: Array = None  # (K, 1 + r, 1 + r) L; a row has d (1, u) L (1, u)' more `excess`

    @classmethod
    def gaussian(cls, weight: np.ndarray, mean: np.ndarray, precision: np.ndarray) -> "Components":
        """Gaussians with known parameters."""
        log_det = blocks.log_det(precision).sum(1)
        return cls(weight, np.log(weight), mean, precision, log_det, np.zeros(len(mean)))

    def scale_blocks(self) -> np.ndarray:
        """(K, B, b, b) covariances of Gaussians, or scales of Student-t's."""
        scale = blocks.inverse(self.precision)
        if self.shape is None:
            return scale
        return scale * (self.rate / self.shape)[:, None, None, None]

    def take(self, index: np.ndarray) -> "Components":
        return Components(*(f[index] if isinstance(f, np.ndarray) else f for f in self))


class Statistics(NamedTuple):
    """Sums over the rows. Each row enters with its sample weight.

    r is a row's responsibility, w the weight that the objective gives it (r itself, except under
    BYY), z its expected latent scale (1 for Gaussians), and e its offset from `at.mean`.
    """

    at: Components
    count: np.ndarray  # type: ignore[assignment]  # (K,) sum r
    share: np.ndarray  # (K,) sum w, for the weights; (K + 1,) with noise
    mass: np.ndarray  # (K,) sum w, for the components
    pull: np.ndarray  # (K,) sum w z
    first: np.ndarray  # (K, d) sum w z e
    second: np.ndarray  # (K, B, b, b) sum w z e e'
    value: float  # the sum of the objective's row values
    total: float  # N
    log_scale: Array = None  # (K,) sum w E ln z; None leaves the tails as they are
    curvature: Array = None  # (K,) the rows' part of the second derivative in ln shape
    group_share: Array = None  # (K, G) `share` by group
    # Of regressions, where e is a row's offset from its own mean:
    design: Array = None  # (K, 1 + r, 1 + r) sum w z (1, u)' (1, u)
    cross: Array = None  # (K, d, r) sum w z e u'

    def take(self, order: np.ndarray) -> "Statistics":
        """With the components in another order."""
        share = reordered(self.share, order, len(self.count))
        group_share = reordered(self.group_share, order, len(self.count))
        taken = Statistics._make(f[order] if isinstance(f, np.ndarray) else f for f in self)
        return taken._replace(at=self.at.take(order), share=share, group_share=group_share)

    def tail_bend(self) -> np.ndarray:
        """(K,) the likelihood's curvature in ln shape, with the latent scales integrated out."""
        shape = self.at.shape
        return self.curvature + self.mass * shape * (1 - shape * zeta(2, shape))

    def about(self, at: Components) -> "Statistics":
        """With the moments taken about other means, and other slopes."""
        if self.design is not None:
            shift = _beside(at.mean - self.at.mean, at.slopes - self.at.slopes)
            products = _beside(self.first, self.cross)
            moved = shift @ self.design
            both = block_products(products - moved / 2, shift, self.second.shape[-1])
            products = products - moved
            second = self.second - both - both.mT
            return self._replace(
                at=at, first=products[..., 0], cross=products[..., 1:], second=second
            )
        first, second = shift_moments(self.pull, self.first, self.second, at.mean - self.at.mean)
        return self._replace(at=at, first=first, second=second)


def _beside(column: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return np.concatenate([column[..., None], columns], axis=-1)


def block_products(left: np.ndarray, right: np.ndarray, size: int) -> np.ndarray:
    """The blocks of left @ right', for (K, d, r) matrices."""
    k, d, r = left.shape
    return left.reshape(k, d // size, size, r) @ right.reshape(k, d // size, size, r).mT


def shift_moments(
    pull: np.ndarray, first: np.ndarray, second: np.ndarray, shift: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The first and second moments after the origin has moved by the (K, d) `shift` s:

    first - pull s        second - first s' - s first' + pull s s'
    """
    cross = blocks.outer(first - pull[:, None] / 2 * shift, shift, second.shape[-1])
    return first - pull[:, None] * shift, second - cross - cross.mT
