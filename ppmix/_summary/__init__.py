"""The tables of `Fit.summary`: what is said of each component, and how it is laid out."""
