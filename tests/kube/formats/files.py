"""Small deployments for each platform. Each serves org/model on two GPUs with a batch of 64."""

from autotune import StudySpec
from autotune.export import apply
from autotune.jobs.understood import Understood
from autotune.spec.deployed.read import read_deployed
from tests import samples
from tests.export.test_apply import TODAY, winner

NGRAM = '{"method": "ngram", "num_speculative_tokens": 3}'
WINNER = {"tensor-parallel-size": 4, "max-num-seqs": 128, "kv-cache-dtype": "fp8", "speculative-config": NGRAM}
STACK = """\
# Chat.
servingEngineSpec:
  vllmApiKey: hunter-1
  modelSpec:
    - name: chat
      repository: vllm/vllm-openai
      tag: v0.33.0
      modelURL: org/model
      replicaCount: 4
      requestCPU: 2
      requestMemory: 64Gi
      requestGPU: 2  # a pair
      hf_token: hunter-2
      vllmConfig:
        enablePrefixCaching: true
        tensorParallelSize: 2
        extraArgs: ["--max-num-seqs", "64"]
    - name: other
      repository: vllm/vllm-openai
      tag: v0.33.0
      modelURL: org/other
      replicaCount: 4
      requestCPU: 2
      requestMemory: 64Gi
      requestGPU: 2
      vllmConfig: {tensorParallelSize: 2, maxNumSeqs: 64}
"""
RUNTIME = """\
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata: {name: engine}
spec:
  supportedModelFormats: [{name: vLLM, autoSelect: true}]
  containers:
    - name: kserve-container
      image: vllm/vllm-openai:v0.33.0
      args: ["--port=8080", "--model=/mnt/models", "--served-model-name={{.Name}}", "--max-num-seqs=64"]
"""
SERVICE = """\
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata: {name: chat}
spec:
  predictor:
    minReplicas: 4
    maxReplicas: 4
    model:
      modelFormat: {name: vLLM}
      storageUri: hf://org/model
      args:
        - --tensor-parallel-size=2  # a pair
      resources:
        requests: {nvidia.com/gpu: "2"}
        limits: {nvidia.com/gpu: "2"}
"""
HUGGING_FACE = SERVICE.replace("vLLM", "huggingface").replace(
    "args:", "args:\n        - --model_name=chat\n        - --http_port\n        - '80'\n        - --max_num_seqs=64"
)
LLM_SERVICE = """\
apiVersion: serving.kserve.io/v1alpha2
kind: LLMInferenceService
metadata: {name: chat}
spec:
  model: {uri: hf://org/model}
  replicas: 4
  parallelism: {tensor: 2}
  template:
    containers:
      - name: main
        env:
          - {name: VLLM_ADDITIONAL_ARGS, value: "--max-num-seqs 64"}
        resources: {limits: {nvidia.com/gpu: "2"}}
"""


def saved(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def read(given, chart=None):
    return Understood.of(read_deployed(str(given), {}, chart=chart))


def applied(result, given, flags=WINNER, variables=(), knobs=(), chart=None):
    """What it reads as afterwards. The winner keeps the flags that are not tuned."""
    deployed = read_deployed(str(given), {}, chart=chart)
    flags = {name: value for name, value in Understood.of(deployed).flags.items() if name not in TODAY} | flags
    study = winner(result, "vllm serve org/model", flags, variables, knobs)
    samples.amend(result, spec=StudySpec(baseline=deployed.command, deployed=deployed))
    apply(*study)
    assert not apply(*study).changes
    return read(given, chart)


def is_winner(found):
    return found.flags.items() >= WINNER.items() and (found.gpus, found.replicas) == (4, 2)
