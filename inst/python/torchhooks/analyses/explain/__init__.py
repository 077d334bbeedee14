"""Explanations of a model's predictions in terms of its input."""
