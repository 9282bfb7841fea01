"""The coordinator: round logic, its store, aggregation, scoring and the gRPC service."""
