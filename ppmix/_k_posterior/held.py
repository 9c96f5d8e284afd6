"""The values at which a model's params are held while K varies."""

from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from ppmix._fitted.declaration import Declaration
from ppmix._reading.tracing import run_model

Params = dict[str, np.ndarray]


@runtime_checkable
class SpansK(Protocol):
    """A model that knows which of its learned params would not serve another K."""

    def params_across_k(self, learned: Params, starts: Params, k: int) -> Params:
        """Values to replace some of those that were learned with k components."""


class Held(NamedTuple):
    """With the sentences that tell of them."""

    params: Params
    note: str


def held_params(declaration: Declaration) -> Held:
    learned = declaration.guide.params()
    model = declaration.function
    k = declaration.n_components
    replaced: Params = {}
    if learned and isinstance(model, SpansK):
        starts = run_model(model, declaration.x, k, 0).params
        replaced = model.params_across_k(learned, {n: starts[n].value for n in learned}, k)
    params = learned | replaced
    moved = [name for name in learned if not np.array_equal(params[name], learned[name])]
    note = ""
    if kept := [name for name in learned if name not in moved]:
        note += f" The prior at every K has the fit's {', '.join(kept)}."
    if moved:
        named = [name if params[name].ndim else f"{name} = {params[name]:.3g}" for name in moved]
        note += f" To suit any K, the prior is wider than the fit's, in {', '.join(named)}."
    return Held(params, note)
