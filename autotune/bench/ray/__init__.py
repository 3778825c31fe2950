"""Real engines on Ray workers. The only user of Ray."""
