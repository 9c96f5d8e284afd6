"""The one model that the paper's closed forms are written for."""

from ppmix.families.elliptical.structure import FULL
from ppmix.guides import Guide, NormalWishart


def plain_gaussians(guide: Guide) -> NormalWishart | None:
    """The conjugate factor of Gaussians with their own full covariances and no noise, or None."""
    factor, family = guide.factor("components"), guide.elliptical
    has_tails = any("tails" in other.roles for other in guide.factors)
    if has_tails or family.structure is not FULL or family.noise is not None:
        return None
    return factor if isinstance(factor, NormalWishart) else None
