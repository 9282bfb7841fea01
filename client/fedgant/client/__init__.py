"""A client: its connection to the coordinator, its data, its training and its evidence."""
