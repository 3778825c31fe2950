"""What is known before a launch: hardware, model, memory and roofline."""
