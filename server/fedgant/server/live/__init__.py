"""What a running coordinator holds in memory, and what it logs."""
