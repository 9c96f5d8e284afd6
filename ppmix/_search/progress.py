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
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not (watched if progress is None else progress):
        yield lambda state: None
        return
    layout = "ppmix: {n} sweeps in {elapsed}{postfix}"
    with tqdm(bar_format=layout, delay=0 if progress else _QUIET_SECONDS, leave=False) as bar:

        def report(state: State) -> None:
            bar.set_postfix_str(f"K = {state.n_components} on {state.stats.total:,.0f} rows", False)
            bar.update()

        yield report
