"""The real pynvml with its library calls replaced: the GPUs are those in the JSON file that STANDIN_GPUS names.

Each is an object with any of: name, gib, used_gib, pids, pair (GPUs of one pair share NVLink), numa, throttle, bare
(most queries unsupported, as under WSL2). `{"error": N}` instead of the list makes NVML fail with that code.
"""

import ctypes
import importlib.metadata
import importlib.util
import json
import os
import sys
from pathlib import Path

_spec = importlib.util.spec_from_file_location(
    __name__, importlib.metadata.distribution("nvidia-ml-py").locate_file("pynvml.py")
)
_spec.loader.exec_module(sys.modules[__name__])
_real = globals()


def _gpus():
    return json.loads(Path(os.environ["STANDIN_GPUS"]).read_text())


def _supported(handle):
    gpu = _gpus()[handle]
    if gpu.get("bare"):
        raise _real["NVMLError"](_real["NVML_ERROR_NOT_SUPPORTED"])
    return gpu


def _init():
    if isinstance(gpus := _gpus(), dict):
        raise _real["NVMLError"](gpus["error"])


def _memory(handle, version=None):
    gpu = _supported(handle) if version else _gpus()[handle]
    kind = _real["c_nvmlMemory_v2_t" if version else "c_nvmlMemory_t"]
    return kind(total=int(gpu.get("gib", 79.19) * 2**30), used=int(gpu.get("used_gib", 0) * 2**30))


def _processes(handle):
    return [
        _real["nvmlFriendlyObject"]({"pid": pid, "usedGpuMemory": 2**30}) for pid in _supported(handle).get("pids", [])
    ]


def _link(one, other, _):
    linked = _supported(one).get("pair", 0) == _supported(other).get("pair", 0)
    return _real["NVML_P2P_STATUS_OK" if linked else "NVML_P2P_STATUS_NOT_SUPPORTED"]


def _ancestor(one, other):
    near = _supported(one).get("numa") == _supported(other).get("numa")
    return _real["NVML_TOPOLOGY_NODE" if near else "NVML_TOPOLOGY_SYSTEM"]


_replaced = {
    "nvmlInit": _init,
    "nvmlShutdown": lambda: None,
    "nvmlErrorString": lambda code: f"error {code}",
    "nvmlSystemGetDriverVersion": lambda: _gpus()[0].get("driver", "580.65"),
    "nvmlSystemGetCudaDriverVersion": lambda: 13000,
    "nvmlDeviceGetCount": lambda: len(_gpus()),
    "nvmlDeviceGetHandleByIndex": lambda index: index,
    "nvmlDeviceGetName": lambda handle: _gpus()[handle].get("name", "NVIDIA H100 80GB HBM3"),
    "nvmlDeviceGetUUID": lambda handle: f"GPU-{handle}abc-0000",
    "nvmlDeviceGetCudaComputeCapability": lambda handle: (9, 0),
    "nvmlDeviceGetMemoryInfo": _memory,
    "nvmlDeviceGetCpuAffinity": lambda handle, size: (ctypes.c_ulonglong * size)(_supported(handle).get("mask", 0)),
    "nvmlDeviceGetComputeRunningProcesses": _processes,
    "nvmlDeviceGetP2PStatus": _link,
    "nvmlDeviceGetTopologyCommonAncestor": _ancestor,
    "nvmlDeviceGetUtilizationRates": lambda handle: _real["c_nvmlUtilization_t"](_supported(handle).get("use", 90), 50),
    "nvmlDeviceGetPowerUsage": lambda handle: 1000 * _supported(handle).get("watts", 500),
    "nvmlDeviceGetClockInfo": lambda handle, _: _supported(handle).get("clock", 1800),
    "nvmlDeviceGetMaxClockInfo": lambda handle, _: _supported(handle).get("top_clock", 2000),
    "nvmlDeviceGetCurrentClocksThrottleReasons": lambda handle: _supported(handle).get("throttle", 0),
}
assert _replaced.keys() <= _real.keys(), "the stand-in offers only what the real module has"
_real.update(_replaced)
