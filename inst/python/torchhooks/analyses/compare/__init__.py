"""Comparing and probing representations, from memory or from a store."""
