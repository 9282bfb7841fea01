"""What both sides need to talk over gRPC: addresses, invites, channels and chunks."""
