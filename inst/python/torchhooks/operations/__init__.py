"""Seeing the operations inside a module's `forward`, and the attention among them."""
