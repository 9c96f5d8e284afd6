"""The one model that the paper's closed forms are written for."""

from ppmix.families.elliptical.structure import FULL
from ppmix.guides import Guide, NormalWishart


def plain_gaussians(guide: Guide) -> NormalWishart | None:
    """The conjugate factor of Gaussians with their own full covariances and no noise, or None."""
    factor, seen = guide.factor("components"), guide.elliptical
    full = seen.structure is FULL
    gaussian = not any("tails" in other.roles for other in guide.factors)
    plain = full and gaussian and seen.noise is None
    return factor if plain and isinstance(factor, NormalWishart) else None
