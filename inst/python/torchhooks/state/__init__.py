"""Freezing, moving and snapshotting models."""
