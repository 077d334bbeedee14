"""Errors, nested values, tensors, memory and files, and every use of torch's private API."""
