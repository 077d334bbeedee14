"""Errors, nested values, layer names, and guards that leave a model as it was."""
