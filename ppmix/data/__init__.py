"""Users' rows: checking them, reading them in batches, and summarising them. NumPy only."""
