"""Where `make engines` puts the real engines."""

import os

from tests.standin.lab import ROOT, Lab

HOME = ROOT / ".engines"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL_VLLM = {"enforce-eager": True, "gpu-memory-utilization": 0.2, "max-model-len": 512}
QUIET = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}


def real_lab(path):
    """No stand-in engine and no declared GPUs."""
    lab = Lab(path)
    lab.environment = os.environ | QUIET | {"AUTOTUNE_HOME": str(HOME), "CUDA_VISIBLE_DEVICES": ""}
    lab.environment["PATH"] = f"{HOME}/vllm/bin:{os.environ['PATH']}"
    return lab
