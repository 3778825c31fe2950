"""The search: trials of configurations on single replicas, side by side."""
