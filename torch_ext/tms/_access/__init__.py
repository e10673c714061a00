"""What must happen before a tensor is used other than by an op."""
