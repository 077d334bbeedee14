"""Rows of layers, from a data set or from your own loop."""
