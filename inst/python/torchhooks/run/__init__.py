"""Turning inputs into batches, and the batch loop."""
