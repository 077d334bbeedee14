"""Sizes, layer tables and costs."""
