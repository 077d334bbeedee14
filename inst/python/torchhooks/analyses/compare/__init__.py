"""Comparisons and probes of representations, read from memory or from a store."""
