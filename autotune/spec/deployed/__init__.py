"""What the user runs today, read from the file that they deploy. Nothing in it is ever executed."""
