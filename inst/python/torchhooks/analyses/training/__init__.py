"""Running and training in batches, and the statistics of layers meanwhile."""
