"""Recorders, statistics, extraction and the store."""
