"""The real pynvml with its library calls replaced: the GPUs are those in the JSON file that STANDIN_GPUS names.

Each is an object with any of: name, gib, used_gib, pids, pair (GPUs of one pair share NVLink), numa, throttle, bare
(most queries unsupported, as under WSL2), denied, memory_error (as in NOT_SUPPORTED), slices (objects like these,
or null for one that is not ours). `{"error": N}` instead of the list makes NVML fail with that code.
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


def _fail(name):
    raise _real["NVMLError"](_real[f"NVML_ERROR_{name}"])


def _device(handle):
    """A GPU's handle is its index, and a slice's is that and its own."""
    if isinstance(handle, int):
        return _gpus()[handle]
    slices = _gpus()[handle[0]]["slices"]
    return slices[handle[1]] if handle[1] < len(slices) and slices[handle[1]] is not None else _fail("NOT_FOUND")


def _supported(handle):
    return _fail("NOT_SUPPORTED") if (gpu := _device(handle)).get("bare") else gpu


def _whole(handle):
    return _supported(handle) if isinstance(handle, int) else _fail("INVALID_ARGUMENT")


def _slice(handle, place):
    _device((handle, place))
    return handle, place


def _uuid(handle):
    return f"GPU-{handle}abc-0000" if isinstance(handle, int) else "MIG-{}-{}".format(*handle)


def _init():
    if isinstance(gpus := _gpus(), dict):
        raise _real["NVMLError"](gpus["error"])


def _memory(handle, version=None):
    gpu = _supported(handle) if version else _device(handle)
    if "memory_error" in gpu:
        _fail(gpu["memory_error"])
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
    "nvmlDeviceGetHandleByIndex": lambda index: _fail("NO_PERMISSION") if _device(index).get("denied") else index,
    "nvmlDeviceGetHandleByUUID": lambda uuid: _slice(*map(int, uuid.split("-")[1:])),
    "nvmlDeviceGetIndex": lambda handle: handle,
    "nvmlDeviceGetMigMode": lambda handle: [int("slices" in _supported(handle))] * 2,
    "nvmlDeviceGetMaxMigDeviceCount": lambda handle: 7,
    "nvmlDeviceGetMigDeviceHandleByIndex": _slice,
    "nvmlDeviceGetDeviceHandleFromMigDeviceHandle": lambda handle: handle[0],
    "nvmlDeviceGetName": lambda handle: _device(handle).get("name", "NVIDIA H100 80GB HBM3"),
    "nvmlDeviceGetUUID": _uuid,
    "nvmlDeviceGetCudaComputeCapability": lambda handle: (9, 0),
    "nvmlDeviceGetMemoryInfo": _memory,
    "nvmlDeviceGetCpuAffinity": lambda handle, size: (ctypes.c_ulonglong * size)(_supported(handle).get("mask", 0)),
    "nvmlDeviceGetComputeRunningProcesses": _processes,
    "nvmlDeviceGetP2PStatus": _link,
    "nvmlDeviceGetTopologyCommonAncestor": _ancestor,
    "nvmlDeviceGetUtilizationRates": lambda handle: _real["c_nvmlUtilization_t"](_whole(handle).get("use", 90), 50),
    "nvmlDeviceGetPowerUsage": lambda handle: 1000 * _whole(handle).get("watts", 500),
    "nvmlDeviceGetClockInfo": lambda handle, _: _supported(handle).get("clock", 1800),
    "nvmlDeviceGetMaxClockInfo": lambda handle, _: _supported(handle).get("top_clock", 2000),
    "nvmlDeviceGetCurrentClocksThrottleReasons": lambda handle: _supported(handle).get("throttle", 0),
}
assert _replaced.keys() <= _real.keys(), "the stand-in offers only what the real module has"
_real.update(_replaced)
