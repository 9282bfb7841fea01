"""Who may call the coordinator: invites, certificates and the gate before every call."""
