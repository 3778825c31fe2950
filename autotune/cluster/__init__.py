"""Where trials run. The only user of Ray."""
