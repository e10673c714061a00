"""Moving tensors that exist already into a tag."""
