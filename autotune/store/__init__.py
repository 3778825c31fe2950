"""The study folder and its format version."""
