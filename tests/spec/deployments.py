"""Deployments as people write them. Each serves org/model on two GPUs with a batch of 64, and sets NCCL_DEBUG=WARN."""

SCRIPTS = {
    "one-line": "NCCL_DEBUG=WARN vllm serve org/model -tp 2 --max-num-seqs=64\n",
    "continued": """\
#!/usr/bin/env bash
# Chat für alle.
set -euo pipefail
export NCCL_DEBUG=WARN CUDA_VISIBLE_DEVICES=2,3
NAME=org/model
: "${BATCH:=64}"
SHORT=${NAME##*/}
exec vllm serve "$NAME" \\
  --tensor-parallel-size "${SHARDS:-2}" \\
  `# --enforce-eager was slower` \\
  --max-num-seqs $BATCH  # measured in May
""",
    "array": """\
#!/bin/bash
args=(
  --model org/model  # the base one
  --tensor_parallel_size 2  # half a machine
)
args+=(--max-num-seqs 64)
if [ -n "${QUANT:-}" ]; then args+=(--quantization "$QUANT"); fi
[[ ${EAGER:-0} == 1 ]] && args+=(--enforce-eager)
env NCCL_DEBUG=WARN python3 -u -m vllm.entrypoints.openai.api_server "${args[@]}" "$@"
""",
    "function": """\
#!/bin/bash
export NCCL_DEBUG=WARN
serve() {
  local size=$1
  vllm serve org/model -tp "$size" $TUNING
}
TUNING="--max-num-seqs 64"
if [ "${PROFILE:-large}" = small ]; then
  serve 1
else
  serve 2
fi
""",
    "background": """\
mkdir -p logs && NCCL_DEBUG=WARN nohup vllm serve --max-num-seqs 64 org/model >logs/$USER-$(date +%F).log 2>&1 -tp 2 &
echo $! > serve.pid  # for the cron job
""",
    "inner-shell": """\
# Started by hand.
NCCL_DEBUG=WARN bash -c 'vllm serve org/model -tp 2 --max-num-seqs 64' 2>&1 | tee log
""",
}
COMMANDS = {
    "slurm": """\
#!/bin/bash
#SBATCH --job-name=chat
#SBATCH --gres=gpu:h100:2  # one node
module load cuda
export NCCL_DEBUG=WARN
srun --ntasks 1 uv run vllm serve org/model \\
    --host $(hostname -i) --port ${PORT} \\
    -tp 2 --max-num-seqs 64
""",
    "sudo": "sudo -u vllm NCCL_DEBUG=WARN numactl -N 0 vllm serve org/model -tp 2 --max-num-seqs 64",
    "docker": """\
#!/bin/sh
# Replaces the old container.
docker rm -f chat || true
docker run -dit --name chat --gpus '"device=0,1"' --shm-size=8g -p 8000:8000 \\
  -e NCCL_DEBUG=WARN \\
  vllm/vllm-openai:v0.33.0 \\
  org/model \\
  --tensor-parallel-size 2 \\
  --max-num-seqs 64
""",
    "podman": """\
export NCCL_DEBUG=WARN
podman run --rm --device nvidia.com/gpu=0 --device nvidia.com/gpu=1 --env NCCL_DEBUG --entrypoint /bin/bash \\
  team/llm:7 -lc "pip install orjson && vllm serve org/model -tp 2 --max-num-seqs 64"
""",
}
COMPOSE = {
    "compose-folded": """\
# Chat.
services:
  proxy:
    image: nginx
  chat:
    image: "vllm/vllm-openai:${TAG:-v0.33.0}"  # pinned
    command: >
      --model org/model
      --tensor-parallel-size ${SHARDS:-2}
      --max-num-seqs 64
    environment:
      NCCL_DEBUG: WARN  # for the on-call
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              device_ids: ["0", "1"]
""",
    "compose-anchors": """\
x-engine: &engine
  image: vllm/vllm-openai:v0.33.0
  ipc: host
services:
  chat:
    <<: *engine
    environment: [NCCL_DEBUG=WARN]
    command:
      - org/model
      - -tp
      - 2  # two cards
      - --max-num-seqs=64
    deploy:
      replicas: 4
      resources: {reservations: {devices: [{capabilities: [gpu], count: 2}]}}
""",
    "compose-shell": """\
services:
  chat:
    image: team/llm:7
    entrypoint: ["/bin/sh", "-c"]
    command: ["BATCH=64; NCCL_DEBUG=WARN exec vllm serve org/model -tp 2 --max-num-seqs $$BATCH"]
""",
}
KUBERNETES = {
    "k8s-block": """\
apiVersion: apps/v1
kind: Deployment
metadata:
  name: chat
spec:
  replicas: 4  # a whole machine
  template:
    spec:
      containers:
      - name: exporter
        image: team/vllm-exporter:1
        args: [--listen=:9100]
      - name: engine
        image: vllm/vllm-openai:v0.33.0  # pinned
        args:
        - --model
        - $(WEIGHTS)
        # Agreed with the platform team.
        - --tensor-parallel-size
        - "2"  # NVLink pairs
        - --max-num-seqs=64
        env:
        - name: WEIGHTS
          value: org/model
        - name: NCCL_DEBUG
          value: WARN  # for the on-call
        resources:
          requests:
            nvidia.com/gpu: "2"
          limits:
            nvidia.com/gpu: 2
""",
    "k8s-script": """\
apiVersion: v1
kind: ConfigMap
metadata: {name: settings}
data: {NCCL_DEBUG: WARN, BATCH: "64"}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: chat}
spec:
  template:
    spec:
      containers:
        - name: engine
          image: team/llm:7
          envFrom: [{configMapRef: {name: settings}}]
          command: [bash, -c]
          args:
            - |
              # Warm the cache first.
              ls /models > /dev/null
              exec vllm serve org/model \\
                --tensor-parallel-size 2 \\
                --max-num-seqs "$BATCH"
          resources: {limits: {nvidia.com/gpu: 2}}
""",
    "k8s-quoted": """\
apiVersion: v1
kind: Pod
metadata: {name: chat}
spec:
  containers:
    - image: team/llm:7
      command: ["/bin/sh", "-c"]
      args: [
        "NCCL_DEBUG=WARN vllm serve \\"org/model\\" -tp 2
         --max-num-seqs 64"  # one string
      ]
""",
    "k8s-json": """\
{
\t"apiVersion": "apps/v1",
\t"kind": "Deployment",
\t"spec": {"replicas": 4, "template": {"spec": {"containers": [{
\t\t"image": "team/llm:7",
\t\t"env": [{"name": "NCCL_DEBUG", "value": "WARN"}],
\t\t"resources": {"limits": {"nvidia.com/gpu": "2"}},
\t\t"args": [
\t\t\t"--model", "org/model",
\t\t\t"--tensor-parallel-size", "2",
\t\t\t"--max-num-seqs", "64"
\t\t]
\t}]}}}
}
""",
    "k8s-mounted-script": """\
apiVersion: v1
kind: List
items:
  - kind: ConfigMap
    metadata: {name: start}
    data:
      run.sh: |
        export NCCL_DEBUG=WARN  # for the on-call
        vllm serve org/model -tp 2 --max-num-seqs 64
  - kind: Job
    spec:
      template:
        spec:
          volumes: [{name: start, configMap: {name: start}}]
          containers:
            - {image: "team/llm:7", command: [bash, /start/run.sh], volumeMounts: [{name: start, mountPath: /start}]}
""",
}
UNITS = {
    "unit": """\
[Unit]
Description=Chat

[Service]
# Two cards.
Environment=NCCL_DEBUG=WARN "CUDA_VISIBLE_DEVICES=0,1" SHARDS=2
EnvironmentFile=-/etc/default/no-such-chat
ExecStartPre=/bin/true
ExecStart=-/opt/llm/bin/vllm serve org/model \\
# --enforce-eager \\
    --tensor-parallel-size ${SHARDS} \\
    --max-num-seqs 64
Restart=always
""",
    "unit-options": """\
[Service]
Environment="OPTIONS=-tp 2 --max-num-seqs 64"
ExecStart=/usr/bin/docker run --rm --name %n --gpus 2 -e NCCL_DEBUG=WARN vllm/vllm-openai:v0.33.0 org/model $OPTIONS
""",
    "unit-shell": """\
[Service]
Environment=NCCL_DEBUG=WARN
ExecStart=/bin/bash -c 'cd /srv && exec vllm serve org/model -tp 2 --max-num-seqs 64'
""",
}
ALL = SCRIPTS | COMMANDS | COMPOSE | KUBERNETES | UNITS
