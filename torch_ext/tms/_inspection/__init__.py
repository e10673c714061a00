"""Questions about tags, devices and tensors."""
