"""Time, memory and bytes, each beside its peer. docs/speed.md has the figures."""
