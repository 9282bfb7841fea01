"""`fedgant check`."""
