"""The probabilistic model behind the search."""
