"""Pictures of a fit. Each function draws on `ax`, or on a new figure, and returns the axes."""

from ppmix.plots.clusters import mixture
from ppmix.plots.dendrogram import tree
from ppmix.plots.scores import comparison, convergence, path
from ppmix.plots.shares import groups
from ppmix.plots.style import figure_size

__all__ = ["comparison", "convergence", "figure_size", "groups", "mixture", "path", "tree"]
