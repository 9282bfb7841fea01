"""From a round's diffs to the next global model, and the checks on both."""
