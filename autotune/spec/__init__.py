"""What the user asks for: study, search space, workload and limits."""
