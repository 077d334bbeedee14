"""Gradients of a target at layers, and Grad-CAM."""
