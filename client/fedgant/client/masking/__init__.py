"""A client's part in secure aggregation."""
