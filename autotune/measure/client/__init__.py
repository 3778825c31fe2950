"""Sends requests to a running server, and turns their times into a probe's figures."""
