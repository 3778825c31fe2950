# Real vLLM on the CPU, with a model and requests small enough for two cores. `make demo` runs it.
name: demo
model: HuggingFaceTB/SmolLM2-135M-Instruct
gpus: 0
budget: 17m
trials: 4
input_tokens: 64
output_tokens: 24
probe_time: 6s
# Both sides get these. Without them a start takes four minutes, and most of the RAM.
context: 512
set:
  enforce-eager: true
  gpu-memory-utilization: 0.2
