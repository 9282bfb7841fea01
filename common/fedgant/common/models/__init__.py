"""Building a model, choosing its device, and running it on images."""
