"""How fair the scores are, against exact Shapley values. README.md has the method."""
