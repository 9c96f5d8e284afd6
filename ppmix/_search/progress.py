"""Progress for a person who is waiting, and silence otherwise."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from ppmix.objectives.base import State

_QUIET_SECONDS = 2.0


@contextmanager
def reporting(progress: bool | None) -> Iterator[Callable[[State], None]]:
    """Yields the function to call after each step. None shows slow fits where someone watches."""
    if not _is_shown(progress):
        yield lambda state: None
        return
    layout = "ppmix: {n} sweeps in {elapsed}{postfix}"
    with tqdm(bar_format=layout, delay=0 if progress else _QUIET_SECONDS, leave=False) as bar:

        def report(state: State) -> None:
            bar.set_postfix_str(f"K = {state.n_components} on {state.stats.total:,.0f} rows", False)
            bar.update()

        yield report


@contextmanager
def share_done(progress: bool | None, task: str) -> Iterator[Callable[[float], None]]:
    """Yields the function to call with the share of a task that is done, from 0 to 1."""
    if not _is_shown(progress):
        yield lambda share: None
        return
    layout = f"ppmix: {task} {{percentage:3.0f}}%|{{bar}}| {{elapsed}}"
    delay = 0 if progress else _QUIET_SECONDS
    with tqdm(total=100, bar_format=layout, delay=delay, leave=False) as bar:

        def report(share: float) -> None:
            bar.update(max(int(100 * share) - bar.n, 0))

        yield report


def _is_shown(progress: bool | None) -> bool:
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return watched if progress is None else progress
