"""Computing while a model resumes."""
