"""Differential privacy: the Gaussian mechanism, and the private summary that uses it."""
