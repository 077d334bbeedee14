"""Runs and training in batches, and the statistics of layers during them."""
