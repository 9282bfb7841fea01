"""Contribution scores, from a test set that GANT generates. docs/scoring.md has the formulas."""
