"""The results that people take away from a run."""
