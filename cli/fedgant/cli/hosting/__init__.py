"""`fedgant serve` and `fedgant run`."""
