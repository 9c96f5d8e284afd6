"""K covariance matrices in the room that their structure needs."""

from typing import NamedTuple

import numpy as np

from ppmix._util import blocks
from ppmix.data.columns import Columns


class Covariances(NamedTuple):
    """Block-diagonal matrices, plus W_k W_k' where there are loadings."""

    blocks: np.ndarray  # (K, B, b, b); see `ppmix._util.blocks`
    loadings: np.ndarray | None = None  # (K, R, d), each W_k'

    def dense(self) -> np.ndarray:
        """(K, d, d)."""
        matrices = blocks.dense(self.blocks)
        return matrices if self.loadings is None else matrices + self.loadings.mT @ self.loadings

    def variances(self, columns: Columns) -> np.ndarray:
        """(K, all columns) the diagonals, with those of the columns that were set aside."""
        k, n_blocks, size, _ = self.blocks.shape
        kept = blocks.diagonal(self.blocks)
        slopes = columns.loading.reshape(-1, n_blocks, size).swapaxes(0, 1)
        aside = np.array([(slopes @ own * slopes).sum((0, 2)) for own in self.blocks])
        variances = np.empty((k, len(columns)))
        variances[:, columns.kept] = kept
        variances[:, columns.aside] = aside
        if self.loadings is not None:
            variances += (columns.widen(self.loadings, shift=False) ** 2).sum(1)
        return variances
