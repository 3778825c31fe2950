# Which engine serves this model best, with no loss of precision?
name: engines
model: Qwen/Qwen3-8B
engine: [vllm, lmdeploy, sglang]
budget: 2h
lossless: true
set:
  vllm:gpu-memory-utilization: 0.9
