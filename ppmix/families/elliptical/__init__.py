"""Gaussian and Student-t components, under every covariance structure."""
