"""Sweeps, paths and edges: which parts of a model carry a score, and to which other parts."""
