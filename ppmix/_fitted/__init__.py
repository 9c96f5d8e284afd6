"""A fitted model as plain records."""
