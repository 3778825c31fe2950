"""The parts of a running study, which tune.py strings together."""
