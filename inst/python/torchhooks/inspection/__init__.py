"""Dry runs, and what they find: facts, axes, leaks and the graph of a pass."""
