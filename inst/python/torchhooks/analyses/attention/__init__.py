"""Attention maps, their rollout, and the addresses of a transformer's parts."""
