"""Where launches run: on Ray, or in a simulation."""
