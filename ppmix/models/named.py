"""The built-in models by name, for the command and the scikit-learn estimators."""

from collections.abc import Callable, Hashable, Mapping

from ppmix._util.arguments import check_choice
from ppmix.models import Model, dirichlet, dnw, flat, jeffreys, student_t

_FACTORIES: dict[str, Callable[..., Model]] = {
    f.__name__: f for f in (dnw, student_t, jeffreys, dirichlet, flat)
}


def named_model(
    name: str,
    covariance: str = "full",
    noise: bool = False,
    kinds: Mapping[Hashable, str] | None = None,
) -> Model:
    check_choice("model", name, tuple(_FACTORIES))
    if kinds and name not in ("dnw", "student_t"):
        raise ValueError(f"The {name} model is for measurements; kinds need dnw or student_t.")
    if kinds:
        return _FACTORIES[name](covariance=covariance, noise=noise, kinds=kinds)
    if covariance == "full":
        return _FACTORIES[name](noise=noise)
    if name not in ("dnw", "student_t"):
        raise ValueError(
            f"The {name} model has full covariances; {covariance!r} needs dnw or student_t."
        )
    return _FACTORIES[name](covariance=covariance, noise=noise)
