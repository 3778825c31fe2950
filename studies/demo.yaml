# Real vLLM on the CPU, with a model and requests small enough for two cores. `make demo` runs it.
name: demo
model: HuggingFaceTB/SmolLM2-135M-Instruct
gpus: 0
budget: 18m
input_tokens: 64
output_tokens: 24
probe_time: 24s
# The baseline is poor on purpose, so that there is a gain to find on any processor. It serves one request at a time,
# as a command does that was written to save memory.
baseline: >
  vllm serve HuggingFaceTB/SmolLM2-135M-Instruct
  --max-num-seqs 1 --max-model-len 512 --enforce-eager --gpu-memory-utilization 0.2
# Without eager mode, a start takes four minutes.
set:
  enforce-eager: true
