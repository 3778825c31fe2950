"""Makes the requests of a workload, with the model's own tokenizer."""
