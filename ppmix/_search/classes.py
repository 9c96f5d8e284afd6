"""Which labelled class each component belongs to. Every class's first component comes first."""

from dataclasses import replace

import numpy as np
from scipy.optimize import linear_sum_assignment

from ppmix._sweep import bodies
from ppmix._sweep.data_pass import DataPass
from ppmix.data.rows import Rows
from ppmix.families import Family
from ppmix.families.records import OwnComponents


def is_of_class(labelled: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Whether rows of which so many carry a class's label belong to it, and are no new cluster.

    `expected` is how many would, at the rate at which that class is labelled elsewhere.
    """
    return labelled >= np.maximum(expected / 4, 0.5)


def claims(rows: Rows, family: Family, at: OwnComponents, n_classes: int) -> np.ndarray:
    """(1 + classes, K) the rows that each component would take if it could not see the labels.

    The first row of the table counts the unlabelled ones.
    """
    assert rows.label is not None
    chances = DataPass(replace(rows, label=None), family).each_row(at, bodies.probabilities)
    members = (rows.label == np.arange(-1, n_classes)[:, None]) * rows.weights
    return members @ chances[:, : len(at.weight)]


def tally(rows: Rows, cluster: np.ndarray, k: int, n_classes: int) -> np.ndarray:
    """The same table, for a given cluster of each row; -1 is none."""
    assert rows.label is not None
    cell = (rows.label + 1) * (k + 1) + cluster + 1
    return np.bincount(cell, rows.weights, (n_classes + 1) * (k + 1)).reshape(-1, k + 1)[:, 1:]


def matched(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From such a table, an order of the components and the (K,) owners in that order."""
    labelled, count = table[1:], table.sum(0)
    n_classes, k = labelled.shape
    # A class that the table says nothing of keeps the component in its place.
    first = linear_sum_assignment(labelled + 1e-9 * np.eye(n_classes, k), maximize=True)[1]
    rate = labelled[np.arange(n_classes), first] / np.maximum(count[first], 1e-9)
    best = labelled.argmax(0)
    owner = np.where(is_of_class(labelled.max(0), count * rate[best]), best, -1)
    owner[first] = np.arange(n_classes)
    order = np.r_[first, np.setdiff1d(np.arange(k), first)]
    return order, owner[order]
