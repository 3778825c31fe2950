"""Where `make engines` puts the real engines, and how a test starts one."""

import os
import signal
import subprocess
from contextlib import contextmanager

from autotune.web import call
from tests.standin.lab import ROOT, Lab, until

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


@contextmanager
def running(command, url, timeout_s, **options):
    """Until it is healthy or has ended. On leaving, its whole group is stopped."""
    server = subprocess.Popen(command, start_new_session=True, **options)
    try:
        until(lambda: server.poll() is not None or call(f"{url}/health")[0] == 200, timeout_s)
        yield url
    finally:
        os.killpg(server.pid, signal.SIGTERM)
        server.wait()
