"""The one tap on torch's hook API, and the hooks built on it."""
