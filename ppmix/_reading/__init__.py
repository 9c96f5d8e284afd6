"""Read a NumPyro model: its family, and a factor for each block of its parameters."""
