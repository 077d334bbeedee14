"""Statistics of layers during training, and what they say of a network."""
