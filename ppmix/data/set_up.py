"""One reading of a large source for all that a fit will ask of its rows."""

from typing import Any

import numpy as np

from ppmix.data.census import add_hashes, add_hashes_of_cells
from ppmix.data.moments import add_moments
from ppmix.data.rows import Fold, Gather, RefuseExtremes, Rows, add_empty
from ppmix.data.sources import Stream, is_small
from ppmix.data.summary import SAMPLE_SIZE
from ppmix.data.table import Names
from ppmix.data.tally import first_fold


def read_for_set_up(rows: Rows, names: Names) -> Rows:
    """The same rows, with the answers at hand. Once weights or columns change, they are read anew.

    This cannot be a stream's first reading, since the sample is drawn from the number of rows.
    """
    if not rows.streamed or is_small(rows.x):
        return rows
    # The refusal comes first, so that no other fold meets an infinite cell.
    folds: list[Fold[Any]] = [RefuseExtremes(names)]
    folds += [add_empty, first_fold(rows), add_moments, add_hashes]
    if rows.extras:
        folds.append(add_hashes_of_cells)
    if isinstance(rows.x, Stream):
        index, _ = rows.drawn(SAMPLE_SIZE, np.random.default_rng(0))  # as `first_sample` does
        folds.append(Gather.of(index))
    return rows.read_ahead(folds)
