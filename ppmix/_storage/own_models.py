"""A user's model in a saved file: no code, but enough numbers to know the function again."""

from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, Self

import numpy as np

from ppmix._fitted.declaration import Declaration
from ppmix._reading.autodiff.compiling import compiled
from ppmix._reading.spelling import OwnModel, RowMixture
from ppmix._reading.tracing import Message, ModelFn, is_likelihood, run_model
from ppmix._util.isolation import scoped
from ppmix.data.extras import Arrays
from ppmix.distributions import unwrap
from ppmix.families.abilities import Differentiates
from ppmix.guides import Guide

_TOLERANCE = 1e-7
# The rows at which a likelihood is compared, in standard deviations from the mean.
_STEPS = np.array([0.0, 0.1, 0.7, -0.4, -0.7])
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
    #: Like the three above, for the covariates and the errors.
    extras: dict[str, tuple[tuple[int, ...], np.ndarray, np.ndarray]] = field(default_factory=dict)
    n_groups: int = 0
    digests: dict[str, str] = field(default_factory=dict)  # as `OwnModel` has them

    @classmethod
    def of(cls, name: str, declaration: Declaration) -> Self:
        model = declaration.function
        x = declaration.x
        saved = cls(name, [], [], x.shape, *_moments(x))
        if isinstance(model, OwnModel):
            numeric = (name for name in ("covariates", "errors") if name in model.rows)
            saved = replace(
                saved,
                extras={n: (model.rows[n].shape, *_moments(model.rows[n])) for n in numeric},
                n_groups=len(declaration.extras.groups),
                digests=dict(model.digests) if model.fitted_extras else {},
            )
        guide = declaration.guide
        given = [guide.values() | guide.params(), guide.params(), guide.params()]
        runs = [saved._run(model, x, guide, values, probe) for probe, values in enumerate(given)]
        probes, outputs = map(list, zip(*runs))
        return replace(saved, probes=probes, outputs=outputs)

    def __call__(self, x: object, n_components: int, **extras: object) -> NoReturn:
        raise ValueError(
            f"This fit was loaded without its model: use ppmix.load(path, model={self.name})."
        )

    def __repr__(self) -> str:
        return self.name

    def made_up_rows(self) -> np.ndarray:
        """Made-up rows with the number, the mean and the covariance of the fitted ones."""
        return _with_moments(self.shape, self.centre, self.covariance)

    def canonical(self, function: ModelFn, x: np.ndarray, given: Arrays, k: int) -> OwnModel:
        """The function on these rows, with made-up extras in place of those that are not given."""
        extras = {name: _with_moments(*moments) for name, moments in self.extras.items()}
        if self.n_groups:
            extras["groups"] = np.arange(len(x)) % self.n_groups
        with np.errstate(all="ignore"):  # made-up values need not lie in a function's domain
            model = OwnModel(function, x, extras | given, k)
        model.digests = self.digests or model.digests
        return model

    def difference(self, model: ModelFn, x: np.ndarray, guide: Guide) -> str | None:
        """How a function departs from the fitted one, in words; None if it does not."""
        for probe, (values, saved) in enumerate(zip(self.probes, self.outputs)):
            try:
                now = self._run(model, x, guide, values, probe)[1]
            except Exception as error:
                return f"it fails at the fitted values with {error!r:.200}"
            for name in now | saved:
                if name not in now or name not in saved:
                    return f"it {'has' if name in now else 'lacks'} the {name}"
                if not _close(now[name], saved[name], name.startswith("site")):
                    return f"it differs in the {name}"
        return None

    def _run(
        self, model: ModelFn, x: np.ndarray, guide: Guide, given: Numbers, probe: int
    ) -> tuple[Numbers, Numbers]:
        """The value of every site; and each one's log density, with the mixture that they make."""
        with scoped():
            run = run_model(model, x, len(guide.components().weight), probe, given)
            values = {}
            outputs: dict[str, Any] = {}
            for name, site in run.messages.items():
                if is_likelihood(site):
                    is_program = isinstance(run.observation, Differentiates)
                    outputs |= self._of_rows(model, site) if is_program else {}
                elif site["type"] == "param":
                    values[name] = outputs[f"param {name!r}"] = site["value"]
                elif site["type"] == "sample":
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

    def _of_rows(self, model: ModelFn, site: Message) -> Numbers:
        """Where no family knows the mixture: its densities at a few rows, and its constants."""
        mixture = unwrap(site["fn"])
        own = model.own if isinstance(model, OwnModel) else {}
        x = self.centre + _STEPS[:, None] * np.sqrt(self.covariance.diagonal())
        x[::2] = x[::2].round()  # for discrete components
        extras = {"groups": np.arange(len(x)) % max(self.n_groups, 1)}
        for name, (_, centre, covariance) in self.extras.items():
            spread = np.sqrt(covariance.diagonal()) if name == "covariates" else centre / 4
            extras[name] = centre + _STEPS[:, None] * spread
        for name, array in own.items():
            extras[name] = np.ones((len(x), *array.shape[1:]), array.dtype)
        if isinstance(mixture, RowMixture):
            extras = {name: extras[name] for name in mixture.extras}
            mixture = RowMixture(mixture.likelihood, mixture.values, extras)
        elif mixture.support.is_discrete:
            x = x.astype(int)
        x = x.reshape(len(x), *mixture.event_shape)
        densities = compiled(mixture.component_log_probs, x)(x)
        weights = 2 + np.cos(np.arange(self.shape[0]))
        sums = {name: np.tensordot(weights, abs(1.0 * array), 1) for name, array in own.items()}
        return {f"site {site['name']!r}": densities} | sums


def _arrays(values: dict[str, Any]) -> Numbers:
    return {name: np.asarray(v, dtype=float) for name, v in values.items() if v is not None}


def _close(now: np.ndarray, saved: np.ndarray, is_logarithm: bool) -> bool:
    return now.shape == saved.shape and np.allclose(
        now, saved, _TOLERANCE, _TOLERANCE if is_logarithm else 0, equal_nan=True
    )


def _moments(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and variance are those of the cells that are not missing."""
    x = x.reshape(len(x), -1)
    centre = np.nanmean(x, 0)
    scaled = np.nan_to_num(x - centre, copy=False) / np.sqrt((~np.isnan(x)).sum(0))
    return centre, scaled.T @ scaled


def _with_moments(shape: tuple[int, ...], centre: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    n = shape[0]
    d = len(centre)
    scale = np.sqrt(covariance.diagonal())
    scale = np.where(scale > 0, scale, 1)
    variances, axes = np.linalg.eigh(covariance / np.outer(scale, scale))
    root = (axes * np.sqrt(np.maximum(variances, 0)))[:, ::-1][:, : n - 1]
    # Cosines are centred, and orthogonal to each other.
    waves = np.cos(np.outer(np.arange(n) + 0.5, np.arange(1, min(d + 1, n))) * (np.pi / n))
    return (centre + np.sqrt(2) * waves @ root.T * scale).reshape(shape)
