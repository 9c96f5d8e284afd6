"""Three small real data sets, as R and its packages distribute them."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import pandas as pd


def path(name: str) -> Path:
    """The CSV file of `"faithful"`, `"galaxies"` or `"penguins"`."""
    file = Path(__file__).with_name(f"{name}.csv")
    if not file.is_file():
        raise ValueError(
            f"There is no data set {name!r}; choose 'faithful', 'galaxies' or 'penguins'."
        )
    return file


def faithful() -> np.ndarray:
    """(272, 2): minutes of eruption and of waiting at Old Faithful (Azzalini and Bowman 1990)."""
    return np.loadtxt(path("faithful"), delimiter=",", skiprows=1)


def galaxies() -> np.ndarray:
    """(82,): velocities of galaxies in km/s (Postman, Huchra and Geller 1986)."""
    return np.loadtxt(path("galaxies"), skiprows=1)


def penguins() -> "pd.DataFrame":
    """344 penguins of the Palmer Archipelago (Gorman, Williams and Fraser 2014; CC0).

    Species, island and sex are text. Four measurements and the year are numbers. It has gaps.
    """
    import pandas as pd  # slow to load, and needed for nothing else

    return pd.read_csv(path("penguins"))
