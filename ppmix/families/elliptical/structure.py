"""Covariance structures: which entries of the K precisions are free. See `ppmix._util.blocks`."""

from typing import NamedTuple


class Structure(NamedTuple):
    """The form of K precision matrices."""

    name: str
    has_matrices: bool  # or else diagonals
    is_tied: bool  # the components share one
    is_spherical: bool  # the columns share one variance

    @property
    def shared_axes(self) -> tuple[int, ...]:
        """The axes of (K, B, b, b) blocks along which the precisions are equal."""
        return tuple(
            axis for axis, shared in enumerate((self.is_tied, self.is_spherical)) if shared
        )

    def block_size(self, d: int) -> int:
        return d if self.has_matrices else 1

    def n_blocks(self, k: int, d: int) -> int:
        """How many blocks are free."""
        across = 1 if self.has_matrices or self.is_spherical else d
        return across if self.is_tied else k * across

    def n_parameters(self, k: int, d: int) -> int:
        size = self.block_size(d)
        return self.n_blocks(k, d) * size * (size + 1) // 2


FULL = Structure("full", has_matrices=True, is_tied=False, is_spherical=False)
TIED = Structure("tied", has_matrices=True, is_tied=True, is_spherical=False)
DIAG = Structure("diag", has_matrices=False, is_tied=False, is_spherical=False)
SPHERICAL = Structure("spherical", has_matrices=False, is_tied=False, is_spherical=True)
#: Those that the built-in models offer.
STRUCTURES = {structure.name: structure for structure in (FULL, TIED, DIAG, SPHERICAL)}
_OTHERS = (
    DIAG._replace(name="tied diag", is_tied=True),
    SPHERICAL._replace(name="tied spherical", is_tied=True),
)
_BY_FORM = {(one.has_matrices, one.shared_axes): one for one in (*STRUCTURES.values(), *_OTHERS)}


def structure_of(d: int, block_size: int, shared_axes: tuple[int, ...]) -> Structure:
    """The structure of blocks of this size. One column counts as a matrix."""
    return _BY_FORM[block_size == d, tuple(shared_axes)]
