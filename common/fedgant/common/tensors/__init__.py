"""State dicts, diffs, and the files in which they travel."""
