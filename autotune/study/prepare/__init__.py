"""What is settled before a study's clock starts. `prepared.py` puts the parts together."""
