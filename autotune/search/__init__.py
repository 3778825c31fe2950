"""What to try next, and who won."""
