"""The documents that people and programs read: the status, the report and the receipt."""
