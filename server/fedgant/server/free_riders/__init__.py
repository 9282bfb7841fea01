"""Telling real training from imitations of it, which a free rider sends to be paid for no work."""
