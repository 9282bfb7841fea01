"""Each command's flags. It imports its code when it runs, so --help and status need no torch."""
