"""The shares of a differentially private run, against exact Shapley values."""
