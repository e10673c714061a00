"""Putting new tensors into a tag."""
