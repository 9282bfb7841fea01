"""From settings to a run that can start: its plan, its initial model and its charter."""
