"""report.json, its tables, and the evidence that they follow from."""
