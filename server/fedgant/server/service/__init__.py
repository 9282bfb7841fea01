"""The answers to clients' calls, and the checks on what they send."""
