"""Reading and copying the state of models that may be paused."""
