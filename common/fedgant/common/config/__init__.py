"""The coordinator's config: what it may say, and how it is read."""
