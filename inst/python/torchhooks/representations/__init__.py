"""Layers' values as analyses read them: a block of rows at a time, from memory or a store."""
