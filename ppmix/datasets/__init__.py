"""Two small real data sets, as R and its MASS package distribute them."""

from pathlib import Path

import numpy as np


def path(name: str) -> Path:
    """The CSV file of `"faithful"` or `"galaxies"`."""
    file = Path(__file__).with_name(f"{name}.csv")
    if not file.is_file():
        raise ValueError(f"There is no data set {name!r}; choose 'faithful' or 'galaxies'.")
    return file


def faithful() -> np.ndarray:
    """(272, 2): minutes of eruption and of waiting at Old Faithful (Azzalini and Bowman 1990)."""
    return np.loadtxt(path("faithful"), delimiter=",", skiprows=1)


def galaxies() -> np.ndarray:
    """(82,): velocities of galaxies in km/s (Postman, Huchra and Geller 1986)."""
    return np.loadtxt(path("galaxies"), skiprows=1)
