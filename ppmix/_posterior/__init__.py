"""Uncertainty: draws from a fit's posterior, intervals, diagnostics and the export to ArviZ."""
