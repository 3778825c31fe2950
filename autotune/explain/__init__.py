"""For people: diagnosis, report, exports and live progress."""
