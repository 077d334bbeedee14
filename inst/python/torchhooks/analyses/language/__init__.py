"""Surprisal, the logit lens, direct parts, patching sweeps and generation."""
