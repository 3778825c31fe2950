"""Why an engine is slow, or does not start."""
