"""The clients of `fedgant run`, and the workers that host them."""
