"""Block-diagonal matrices: the one representation of every covariance structure.

K matrices of size d x d are kept as an array (K, B, b, b) of B blocks of size b, with B b = d.
A full matrix is one block, and a diagonal one is d blocks of size 1. A matrix that is shared
between components or between blocks has length 1 on that axis.
"""

from functools import cache

import numpy as np
from scipy.linalg.lapack import dpotri

TOLERANCE = 1e-9
_LARGE = 48  # from this size on, a call for each block costs less than a general inverse


@cache
def identity(size: int) -> np.ndarray:
    eye = np.eye(size)
    eye.flags.writeable = False
    return eye


def dense(blocks: np.ndarray) -> np.ndarray:
    """(K, B, b, b) blocks as (K, d, d) matrices."""
    if blocks.shape[1] == 1:
        return blocks[:, 0]
    return diagonal(blocks)[:, :, None] * np.eye(blocks.shape[1])


def diagonal(blocks: np.ndarray) -> np.ndarray:
    """The (K, d) diagonals."""
    return blocks.diagonal(axis1=-2, axis2=-1).reshape(len(blocks), -1)


def from_dense(matrices: np.ndarray, size: int) -> np.ndarray:
    """(K, d, d) matrices as blocks of `size`, without what lies outside the blocks."""
    if size == matrices.shape[-1]:
        return matrices[:, None]
    return from_diagonal(matrices.diagonal(axis1=-2, axis2=-1), size)


def from_any(precisions: np.ndarray, k: int, d: int) -> np.ndarray:
    """What broadcasts to (K, d, d) matrices or (K, d) diagonals, in the smallest blocks."""
    if precisions.ndim == 2:
        return from_diagonal(np.broadcast_to(precisions, (k, d)), 1)
    precisions = np.broadcast_to(precisions, (k, d, d))
    return from_dense(precisions, 1 if np.count_nonzero(precisions) == k * d else d)


def from_diagonal(diagonals: np.ndarray, size: int) -> np.ndarray:
    """(..., d) diagonals as (..., B, b, b) blocks."""
    return diagonals.reshape(*diagonals.shape[:-1], -1, size, 1) * identity(size)


def resized(blocks: np.ndarray, size: int) -> np.ndarray:
    """As blocks of another size, without what lies outside those."""
    return blocks if blocks.shape[-1] == size else from_diagonal(diagonal(blocks), size)


def outer(left: np.ndarray, right: np.ndarray, size: int) -> np.ndarray:
    """The blocks of the outer products of (K, d) vectors."""
    return left.reshape(len(left), -1, size, 1) * right.reshape(len(right), -1, 1, size)


def apply(blocks: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Each matrix times its (K, d) vector."""
    columns = vectors.reshape(len(vectors), -1, blocks.shape[-1], 1)
    return (blocks @ columns).reshape(-1, vectors.shape[-1])


def times(blocks: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """Each matrix times its (K, d, r) matrix."""
    k, d, r = matrices.shape
    size = blocks.shape[-1]
    return (blocks @ matrices.reshape(k, d // size, size, r)).reshape(k, d, r)


def quadratic(blocks: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """The (K,) quadratic forms v' M v."""
    return np.vecdot(apply(blocks, vectors), vectors)


def log_det(blocks: np.ndarray) -> np.ndarray:
    """The log determinant of each block. Raises LinAlgError unless all are positive definite."""
    if blocks.shape[-1] > 1:
        return 2 * np.log(np.linalg.cholesky(blocks).diagonal(axis1=-2, axis2=-1)).sum(-1)
    if not blocks.min() > 0:
        raise np.linalg.LinAlgError("Matrix is not positive definite")
    return np.log(blocks[..., 0, 0])


def inverse(blocks: np.ndarray) -> np.ndarray:
    """The inverse of each symmetric block."""
    if blocks.shape[-1] == 1:
        return 1 / blocks
    if blocks.shape[-1] >= _LARGE:
        return np.vectorize(_inverse_by_cholesky, signature="(n,n)->(n,n)")(blocks)
    # Pivoting is not blind to the columns' units, so they are taken out first.
    scale = blocks.diagonal(axis1=-2, axis2=-1) ** -0.5
    scale = scale[..., :, None] * scale[..., None, :]
    inverted = np.linalg.inv(blocks * scale)
    return (inverted + inverted.mT) * (0.5 * scale)


def _inverse_by_cholesky(matrix: np.ndarray) -> np.ndarray:
    upper = dpotri(np.linalg.cholesky(matrix).T, overwrite_c=True)[0]
    whole = upper + upper.T
    np.fill_diagonal(whole, upper.diagonal())
    return whole


def close(one: np.ndarray, other: np.ndarray, tolerance: float = TOLERANCE) -> bool:
    """Whether two arrays agree. An entry of a block has its row's and column's scale."""
    scale = np.abs(other)
    if other.ndim == 4:
        root = np.sqrt(scale.diagonal(axis1=-2, axis2=-1))
        scale = root[..., :, None] * root[..., None, :]
    return bool((np.abs(one - other) <= tolerance * scale).all())
