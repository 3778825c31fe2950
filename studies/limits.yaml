# Two scheduler limits of real vLLM on the CPU, which one launch can try.
name: limits
model: HuggingFaceTB/SmolLM2-135M-Instruct
gpus: 0
budget: 20m
objective: throughput
input_tokens: 64
output_tokens: 24
probe_time: 6s
baseline: >
  vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --max-num-seqs 1 --max-num-batched-tokens 512
  --max-model-len 512 --enforce-eager --gpu-memory-utilization 0.2 --dtype float32
set: {enforce-eager: true, dtype: float32, enable-prefix-caching: true, speculative-config: null}
space:
  max-num-seqs: [1, 4, 16]
  max-num-batched-tokens: [256, 512]
