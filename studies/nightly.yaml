# `autotune nightly studies/nightly.yaml`. A job takes every setting of a study file.
budget: 5h
dir: ../runs/nightly
keep_logs_mb: 500
defaults:
  gpus: 8
  slo: ttft_p95=1s,tpot_p95=50ms
jobs:
  - name: chat-32b
    model: Qwen/Qwen3-32B
  - name: completion-8b
    model: Qwen/Qwen3-8B
    workload: code
    slo: ttft_p95=300ms,tpot_p95=20ms
    budget: 1h
