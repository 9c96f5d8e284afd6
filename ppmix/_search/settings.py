"""The numbers that steer the search, with reasons. `benchmarks/ablation.py` tries the main ones."""

from dataclasses import dataclass
from typing import NamedTuple


class Effort(NamedTuple):
    """How long a trial runs: for `steps` at most, or until it gains less than the two `tol`s."""

    steps: int
    tol: float
    tol_per_row: float


@dataclass
class Settings:
    """Scores and gains are in nats."""

    # Starts
    #: Cuts find clusters that are apart, whichever columns or directions they differ in.
    starts_by_cuts: bool = True
    #: k-means finds those that overlap. It starts well above the usual K, and descends.
    first_k: int = 25
    #: A given K needs no search if its first start has clusters so many standard deviations apart.
    apart: float = 4.5
    #: In more columns each level costs much, and the score has one sharp peak. See `plunge`.
    many_columns: int = 64
    #: There a descent or a trial ends once it has lost this much a row.
    plunge: float = 3.0
    #: Rows are searched in samples that grow by this factor, so that few sweeps read them all.
    sample_growth: int = 12

    # Trials
    #: Enough to rank the levels of a descent, since the next level goes on converging.
    glance: Effort = Effort(2, 0.5, 1e-3)  # noqa: RUF009
    #: Enough to find the peak of a descent.
    rough: Effort = Effort(12, 0.5, 1e-3)  # noqa: RUF009
    #: Enough to compare moves.
    careful: Effort = Effort(150, 0.02, 1e-5)  # noqa: RUF009
    #: Enough to go on from, when a stride has many more to follow.
    passing: Effort = Effort(25, 0.02, 1e-5)  # noqa: RUF009
    #: A trial stops once so many windows at its present pace would not reach the best score.
    patience: float = 8
    #: A trial this far below another will not overtake it by converging.
    clear_loss: float = 10.0
    #: Behind another model, a search stops unless so many times its last two moves would draw near.
    chase: float = 3
    #: And its trials converge only to this share of the gap.
    of_gap: float = 0.005
    #: A move must gain this much to count.
    real_gain: float = 0.05
    #: At the same K it must gain this much, or it may be the same optimum, a little more converged.
    other_optimum: float = 2.0
    #: Components that tile a shape slide against each other for thousands of sweeps. An ascent is
    #: taken to slide if it has more than `many` of them, and has not settled in `slide` steps.
    many: int = 25
    slide: int = 30
    #: It then stops when a window gains less than this a row for each `many` components more,
    negligible_per_row: float = 5e-5
    #: and less than this for each parameter, whose posterior spread is worth half a nat.
    negligible_per_parameter: float = 0.02

    # Moves
    #: In the order in which they are first tried. `Proposals` makes them.
    moves: tuple[str, ...] = (
        "reassignments",
        "adoptions",
        "births",
        "strides",
        "shrinks",
        "splits",
        "clumps",
        "relocations",
        "odd_groups",
        "forms",
        "swaps",
    )
    #: Reassignments may gain this much a row, so trials that close to the best get them too.
    held_fast: float = 0.5
    #: Clusters that overlap show no clear cut, so this many splits are tried whatever their merit.
    blind_splits: int = 3
    #: Real clusters are not Gaussian, and any of several clear cuts may be the one that pays.
    clear_splits: int = 8
    #: On more rows than moves are judged on, a split is tried only within this z of a clear one.
    likely_split: float = -1.0
    #: On this many rows a cut pays if the sample can show it, so one that fails there is dropped.
    jury_rows: int = 500_000
    #: Births look among so many of the least likely rows, which a sample may have missed.
    misfits: int = 256
    #: Clumps are sought around so many rows, of which a clump of 20 almost surely holds one.
    anchors: int = 1024
    #: The fewest rows in a clump; fewer lie close together by chance.
    neighbours: int = 8

    #: Where each K has programs of its own, so many moves are tried that keep it as it is.
    relocations: int = 3
    #: There a cut is often clear because a component is skewed, so strides wait until this long.
    soft_stride: int = 3
    #: And the search goes this far past the best K, from the best start at each.
    look_ahead: int = 2

    # The loop
    #: The default of `fit`.
    tol: float = 1e-3
    #: Progress is judged over this many accepted steps.
    window: int = 3
    #: Extrapolating steps that gain more than this a row may jump to another optimum.
    crawl: float = 1e-3
    #: Without moves nothing undoes such a jump, so an ascent waits longer.
    crawl_alone: float = 3e-4
    #: An extrapolation starts afresh this often, since its metric is that of where it began.
    frame_steps: int = 50


SETTINGS = Settings()
