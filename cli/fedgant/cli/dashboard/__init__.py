"""`fedgant dashboard`: a live, read-only page of a run's status."""
