"""Local training: from a base model and a client's images to its diff."""
