"""The rules of a run, as pure functions of state and time. No torch, gRPC or disk."""
