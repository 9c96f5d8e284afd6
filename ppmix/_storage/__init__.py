"""Saved fits: arrays and JSON in one zip file, which names no code and holds no rows."""

from ppmix._storage.saving import load, save

__all__ = ["load", "save"]
