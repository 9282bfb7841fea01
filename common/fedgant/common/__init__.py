"""What the coordinator and the clients share: settings, data, models and the wire format."""
