"""Contribution scores, from a test set that GANT generates. server/README.md has the formulas."""
