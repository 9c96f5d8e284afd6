"""A user's model in a saved file: no code, but enough numbers to know the function again."""

from dataclasses import dataclass
from typing import Any, NoReturn, Self

import numpy as np

from ppmix._fitted.declaration import Declaration
from ppmix._reading.tracing import ModelFn, is_likelihood, run_model
from ppmix._util.isolation import scoped
from ppmix.guides import Guide

_TOLERANCE = 1e-7
Numbers = dict[str, np.ndarray]


@dataclass(frozen=True, eq=False, repr=False)
class SavedModel:
    """Takes the function's place in a fit that was loaded without it."""

    name: str
    probes: list[Numbers]  # values of the sites: the fitted ones, then made-up ones
    outputs: list[Numbers]  # what the model gave at each
    shape: tuple[int, ...]  # of the x that it ran on
    centre: np.ndarray
    covariance: np.ndarray
    is_of_format_1: bool = False  # if so, `format_1.as_fitted` says what the function meant

    @classmethod
    def of(cls, name: str, declaration: Declaration) -> Self:
        model = declaration.function
        x = declaration.x
        guide = declaration.guide
        given = [guide.values() | guide.params(), guide.params(), guide.params()]
        runs = [_run(model, x, guide, values, probe) for probe, values in enumerate(given)]
        probes, outputs = map(list, zip(*runs))
        return cls(name, probes, outputs, x.shape, *_moments(x.reshape(len(x), -1)))

    def __call__(self, x: object, n_components: int) -> NoReturn:
        raise ValueError(
            f"This fit was loaded without its model: use ppmix.load(path, model={self.name})."
        )

    def __repr__(self) -> str:
        return self.name

    def made_up_rows(self) -> np.ndarray:
        """Made-up rows with the number, the mean and the covariance of the fitted ones."""
        n = self.shape[0]
        d = len(self.centre)
        scale = np.sqrt(self.covariance.diagonal())
        scale = np.where(scale > 0, scale, 1)
        variances, axes = np.linalg.eigh(self.covariance / np.outer(scale, scale))
        root = (axes * np.sqrt(np.maximum(variances, 0)))[:, ::-1][:, : n - 1]
        # Cosines are centred, and orthogonal to each other.
        waves = np.cos(np.outer(np.arange(n) + 0.5, np.arange(1, min(d + 1, n))) * (np.pi / n))
        return (self.centre + np.sqrt(2) * waves @ root.T * scale).reshape(self.shape)

    def difference(self, model: ModelFn, x: np.ndarray, guide: Guide) -> str | None:
        """How a function departs from the fitted one, in words; None if it does not."""
        for probe, (values, saved) in enumerate(zip(self.probes, self.outputs)):
            try:
                now = _run(model, x, guide, values, probe)[1]
            except Exception as error:
                return f"it fails at the fitted values with {error!r:.200}"
            for name in now | saved:
                if name not in now or name not in saved:
                    return f"it {'has' if name in now else 'lacks'} the {name}"
                if not _close(now[name], saved[name], name.startswith("site")):
                    return f"it differs in the {name}"
        return None


def _run(
    model: ModelFn, x: np.ndarray, guide: Guide, given: Numbers, probe: int
) -> tuple[Numbers, Numbers]:
    """The value of every site; and each one's log density, with the mixture that they make."""
    with scoped():
        run = run_model(model, x, len(guide.components().weight), probe, given)
        values = {}
        outputs = {}
        for name, site in run.messages.items():
            if site["type"] == "param":
                values[name] = outputs[f"param {name!r}"] = site["value"]
            elif site["type"] == "sample" and not is_likelihood(site):
                scale = 1 if site["scale"] is None else site["scale"]
                outputs[f"site {name!r}"] = np.sum(
                    scale * np.asarray(site["fn"].log_prob(site["value"]))
                )
                if not site["is_observed"]:
                    values[name] = site["value"]
    trace = run.trace
    family = run.observation
    outputs |= family.signature(trace.parameters)
    outputs |= {
        "weights": trace.weights,
        "noise": family.noise and family.noise[:2],
        "outer noise": family.noise and family.noise.outer and family.noise.outer[:2],
        "resolution": family.resolution,
    }
    return _arrays(values), _arrays(outputs)


def _arrays(values: dict[str, Any]) -> Numbers:
    return {name: np.asarray(v, dtype=float) for name, v in values.items() if v is not None}


def _close(now: np.ndarray, saved: np.ndarray, is_logarithm: bool) -> bool:
    return now.shape == saved.shape and np.allclose(
        now, saved, _TOLERANCE, _TOLERANCE if is_logarithm else 0, equal_nan=True
    )


def _moments(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and variance are those of the cells that are not missing."""
    centre = np.nanmean(x, 0)
    scaled = np.nan_to_num(x - centre, copy=False) / np.sqrt((~np.isnan(x)).sum(0))
    return centre, scaled.T @ scaled
