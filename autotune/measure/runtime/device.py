"""Measures a device itself, through an engine's own torch."""

import os
from contextlib import suppress
from pathlib import Path

import msgspec

from autotune.engines.locate import answer_of
from autotune.errors import AutotuneError
from autotune.secrets import redact
from autotune.sizing.hardware import Gpu

_SCRIPT = Path(__file__).with_name("device_script.py")
_TIMEOUT_S = 120


class DeviceSpeed(msgspec.Struct, frozen=True):
    bandwidth_gb_s: float
    tflops: float


def measure_device(python: Path, gpu: Gpu | None, timeout_s: float = _TIMEOUT_S) -> DeviceSpeed:
    """The speed of a GPU, or of the CPU if none is given."""
    visible = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": gpu.cuda_name if gpu else ""}
    # Without -I, the modules beside the script would shadow the engine's.
    answer = answer_of([python, "-I", _SCRIPT, "cuda" if gpu else "cpu"], os.environ | visible, timeout_s)
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(answer.stdout.strip().rpartition("\n")[2], type=DeviceSpeed)
    lines = answer.stderr.strip().splitlines() or [f"it ended with status {answer.returncode}"]
    reason = next((line for line in reversed(lines) if "Error: " in line), lines[-1])
    raise AutotuneError(f"The speed test through {python} failed: {redact(reason):.300}")
