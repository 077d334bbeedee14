"""Extracting and recording activations."""
