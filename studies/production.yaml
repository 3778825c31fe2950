# Is there anything better than the command we run today, under our latency limits?
name: production
model: Qwen/Qwen3-32B
gpus: 8
budget: 2h
workload: rag
arrivals: poisson
slo: ttft_p95=2s,tpot_p95=50ms
baseline: vllm serve Qwen/Qwen3-32B --tensor-parallel-size 8 --max-model-len 16384
space: space.yaml
gpu_price: 2.5
