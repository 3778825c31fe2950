"""Arguments, logging and exit codes."""
