"""Fitting sparse dictionaries, and reading and writing their folders."""
