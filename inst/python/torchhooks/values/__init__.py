"""Addresses, layouts, axes, masks and labels. Reading one of these never runs a model."""
