"""Any other likelihood: the model's own densities, and their gradients, through the data pass."""
