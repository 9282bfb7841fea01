"""report.html: one page that needs no network and no script, and is the same on any machine."""
