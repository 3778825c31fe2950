"""Checks that a candidate answers as the baseline does."""
