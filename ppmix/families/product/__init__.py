"""The product of a numeric family with those of categories and counts."""
