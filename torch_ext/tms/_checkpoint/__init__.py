"""Loading models and tensors with their files as the backup, and saving them in any state."""

from .load import load
from .pretrained import from_pretrained
from .save import save

__all__ = ["from_pretrained", "load", "save"]
