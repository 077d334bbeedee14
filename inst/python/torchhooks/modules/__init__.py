"""Helpers that recognise a model, find its layers, copy it, and leave it as it was."""
