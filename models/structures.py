"""The built-in covariance structures and stick-breaking weights, ranked by their evidence."""

import ppmix
from ppmix.models import dnw, student_t

if __name__ == "__main__":
    x = ppmix.datasets.faithful()
    models = {name: dnw(covariance=name) for name in ("full", "tied", "diag", "spherical")}
    models["stick-breaking"] = dnw(weights="stick_breaking")
    models["tied Student-t"] = student_t(covariance="tied")
    print(ppmix.compare({name: ppmix.fit(x, model) for name, model in models.items()}))
