"""Surprisal, the logit lens, attribution, patching sweeps and generation."""
