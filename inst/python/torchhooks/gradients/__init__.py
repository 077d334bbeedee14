"""Gradients at layers, Grad-CAM, and per-sample gradients."""
