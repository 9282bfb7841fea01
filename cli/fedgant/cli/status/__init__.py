"""`fedgant status`."""
