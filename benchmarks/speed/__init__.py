"""Time, memory and bytes, each beside its peer. README.md has the figures."""
