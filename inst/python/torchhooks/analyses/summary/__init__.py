"""Describing a model: its layer table, sizes, operations, graph and facts."""
