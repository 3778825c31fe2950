"""Starts and stops an engine, as a process of the host or in a container."""
