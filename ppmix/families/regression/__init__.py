"""Gaussians and Student-t's whose rows have covariates, known errors or both."""
