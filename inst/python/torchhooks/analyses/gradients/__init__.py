"""Gradients at layers, and of each row's own loss."""
