"""Models that are cut up: into pipeline stages, and inside their tensors."""
