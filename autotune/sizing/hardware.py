"""The machine at hand, through NVML. No other module uses NVML."""

import os
import platform
import re
import resource
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
import pynvml

from autotune.errors import AutotuneError
from autotune.sizing.cards import PCIE_GB_S, Card, cpu_card, find_card, guessed_card

GIB = 2**30
# A desktop keeps a little memory in use. More than this share means that someone is working on the GPU.
_IDLE_SHARE = 0.1
_NVLINK_GB_S = 200  # Between a bridge and a switch, for a card whose own figure we lack.
NVLINK, SAME_SWITCH, SAME_NUMA_NODE, FAR = range(4)
NO_GPU = (
    "No NVIDIA GPU is visible here. Check nvidia-smi and CUDA_VISIBLE_DEVICES, and give a container --gpus all. "
    "Without a GPU, tune on the CPU with --gpus 0, or try `autotune plan --gpu-type`."
)
_THROTTLES = {
    "power cap": pynvml.nvmlClocksThrottleReasonSwPowerCap,
    "hardware slowdown": pynvml.nvmlClocksThrottleReasonHwSlowdown,
    "power brake": pynvml.nvmlClocksThrottleReasonHwPowerBrakeSlowdown,
    "heat": pynvml.nvmlClocksThrottleReasonSwThermalSlowdown | pynvml.nvmlClocksThrottleReasonHwThermalSlowdown,
}


@dataclass(frozen=True)
class Gpu:
    index: int  # NVML counts in PCI order.
    name: str
    memory_gib: float
    capability: float
    used_gib: float = 0.0
    busy: bool = False
    cores: tuple[int, ...] = ()
    # What CUDA_VISIBLE_DEVICES calls it: its index, or its UUID if it is a MIG slice or CUDA counts otherwise.
    cuda_name: str = ""
    reports_power: bool = False
    uuid: str = ""

    @property
    def is_slice(self) -> bool:
        return self.cuda_name.startswith("MIG-")

    @property
    def nvml_id(self) -> int | str:
        """For `read_gpus`. A slice's index is that of the whole card, which others use too."""
        return self.cuda_name if self.is_slice else self.index


@dataclass(frozen=True)
class Machine:
    host: str
    cores: tuple[int, ...]
    ram_gib: float
    shm_free_gib: float
    open_files: int
    gpus: list[Gpu] = field(default_factory=list)
    distances: dict[tuple[int, int], int] = field(default_factory=dict)
    driver: str | None = None
    cuda: tuple[int, int] | None = None
    wsl: bool = False
    # NVML's error for each GPU that is denied to us, or broken.
    unreadable: dict[int, str] = field(default_factory=dict)
    # For each hyperthread, the first one of its physical core.
    physical: dict[int, int] = field(default_factory=dict)

    def card(self, gpu: Gpu | None, among: Sequence[Gpu] = ()) -> Card:
        """The card that a GPU is, with the link that joins the GPUs `among`; by default, all the machine's."""
        if gpu is None:
            return cpu_card(self.ram_gib, len(self.cores))
        card = None if gpu.is_slice else find_card(gpu.name)
        card = card or guessed_card(gpu.name, gpu.memory_gib, gpu.capability)
        seen: dict[str, Any] = {"memory_gib": gpu.memory_gib, "capability": gpu.capability}
        if len(gpus := among or self.gpus) > 1:
            joined = 1 + min(sum(self.distances.get((a.index, b.index)) == NVLINK for b in gpus) for a in gpus)
            nvlink_gb_s = card.link_gb_s if card.among(2).has_nvlink else _NVLINK_GB_S
            seen["link_gb_s"] = nvlink_gb_s if joined > 1 else min(card.link_gb_s, 2 * PCIE_GB_S)
            seen["link_gpus"] = joined if 1 < joined < len(gpus) else None
        return card.model_copy(update=seen)


@dataclass(frozen=True)
class Reading:
    """One GPU at one moment. WSL2, vGPU and MIG leave fields out."""

    busy: float | None
    memory_busy: float | None
    used_gib: float | None
    power_w: float | None
    clock_share: float | None
    throttled: list[str]
    pids: list[int]


def survey(environment: Mapping[str, str] = os.environ) -> Machine:
    """The GPUs that CUDA_VISIBLE_DEVICES leaves visible, and the host around them."""
    host: dict[str, Any] = {
        "host": platform.node(),
        "cores": tuple(sorted(os.sched_getaffinity(0))),
        "physical": physical_cores(),
        "ram_gib": psutil.virtual_memory().total / GIB,
        "shm_free_gib": shutil.disk_usage("/dev/shm").free / GIB if Path("/dev/shm").is_dir() else 0.0,
        "open_files": resource.getrlimit(resource.RLIMIT_NOFILE)[1],
        "wsl": "microsoft" in platform.release().lower(),
    }
    visible = environment.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and visible.strip() in ("", "-1", "NoDevFiles"):
        return Machine(**host)
    try:
        with _nvml():
            handles, unreadable = _handles()
            gpus = _visible_gpus(handles, visible)
            pairs = [(a.index, b.index) for a in gpus for b in gpus if a.index != b.index]
            cuda = _optional(pynvml.nvmlSystemGetCudaDriverVersion)
            return Machine(
                **host,
                gpus=gpus,
                unreadable=unreadable,
                distances={(a, b): _distance(handles[a], handles[b]) for a, b in pairs},
                driver=pynvml.nvmlSystemGetDriverVersion(),
                cuda=cuda and (cuda // 1000, cuda % 1000 // 10),
            )
    except pynvml.NVMLError as error:
        absent = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
        if error.value in absent and not has_nvidia_hardware():
            return Machine(**host)
        raise AutotuneError(
            f"This machine has an NVIDIA GPU, but NVML fails: {error}. Check nvidia-smi, reboot after a driver "
            "update, or give the container --gpus all. To use the CPU on purpose, set CUDA_VISIBLE_DEVICES=''."
        ) from None


def has_nvidia_hardware(root: Path = Path("/")) -> bool:
    if any(root.glob("dev/nvidia[0-9]*")):
        return True
    devices = root.glob("sys/bus/pci/devices/*")
    return any(
        (d / "vendor").read_text().strip() == "0x10de" and (d / "class").read_text()[:4] == "0x03" for d in devices
    )


def physical_cores(root: Path = Path("/")) -> dict[int, int]:
    files = root.glob("sys/devices/system/cpu/cpu[0-9]*/topology/thread_siblings_list")
    return {int(file.parents[1].name[3:]): int(re.split(r"\D", file.read_text())[0]) for file in files}


def read_gpus(ids: Sequence[int | str]) -> list[Reading]:
    """A reading of each GPU, named by its index or UUID. Empty if NVML fails."""
    if not ids:
        return []
    try:
        with _nvml():
            return [_reading(_handle(each)) for each in ids]
    except pynvml.NVMLError:
        return []


@contextmanager
def _nvml() -> Iterator[None]:
    pynvml.nvmlInit()  # NVML counts these calls, so they nest.
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def _optional(query: Callable[..., Any], *arguments: object) -> Any:
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return None


def _handle(name: int | str) -> Any:
    return pynvml.nvmlDeviceGetHandleByUUID(name) if isinstance(name, str) else pynvml.nvmlDeviceGetHandleByIndex(name)


def _handles() -> tuple[dict[int, Any], dict[int, str]]:
    """NVML also counts the GPUs that we may not open, and gives an error for each."""
    handles, errors = {}, {}
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            pynvml.nvmlDeviceGetUUID(handle := _handle(index))
            handles[index] = handle
        except pynvml.NVMLError as error:
            errors[index] = error
    if errors and not handles:
        raise errors[0]
    return handles, {index: str(error) for index, error in errors.items()}


def _visible_gpus(handles: dict[int, Any], visible: str | None) -> list[Gpu]:
    """CUDA numbers only the GPUs that it can open, and gives a process whole GPUs or else one MIG slice."""
    uuids = {index: pynvml.nvmlDeviceGetUUID(handle) for index, handle in handles.items()}
    ordinals = {index: str(place) for place, index in enumerate(handles)}
    named: set[int] = set()
    for name in ordinals.values() if visible is None else map(str.strip, visible.split(",")):
        if name.startswith("MIG-"):
            piece = _handle(name)
            index = pynvml.nvmlDeviceGetIndex(pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(piece))
            return [_gpu(index, handles[index], piece, name)]
        found = [i for i in handles if name == ordinals[i] or (re.match("GPU-.", name) and uuids[i].startswith(name))]
        if not found:
            break  # CUDA also stops at the first entry that names no GPU.
        named.add(found[0])
    if handles and not named:
        raise AutotuneError(f"CUDA_VISIBLE_DEVICES={visible} names none of the {len(handles)} GPUs here. Correct it.")
    if whole := [index for index in sorted(named) if not _is_sliced(handles[index])]:
        return [_gpu(i, handles[i], handles[i], str(i) if ordinals[i] == str(i) else uuids[i]) for i in whole]
    slices = [gpu for index in sorted(named) for gpu in _slices(index, handles[index])]
    if named and not slices:
        raise AutotuneError("The GPUs are in MIG mode, and no slice is visible. Create one, or give the container one.")
    return sorted(slices, key=lambda gpu: (gpu.busy, -gpu.memory_gib))[:1]


def _is_sliced(handle: Any) -> bool:
    current, _ = _optional(pynvml.nvmlDeviceGetMigMode, handle) or (None, None)
    return bool(current == pynvml.NVML_DEVICE_MIG_ENABLE)


def _slices(index: int, handle: Any) -> Iterator[Gpu]:
    for place in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        with suppress(pynvml.NVMLError):  # The place is empty, or its slice is someone else's.
            piece = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, place)
            yield _gpu(index, handle, piece, pynvml.nvmlDeviceGetUUID(piece))


def _memory_gib(handle: Any) -> tuple[float, float]:
    """The memory that CUDA can have, and the part of it in use. Only version 2 tells the driver's own apart."""
    memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    memory = memory or pynvml.nvmlDeviceGetMemoryInfo(handle)
    return (memory.total - getattr(memory, "reserved", 0)) / GIB, memory.used / GIB


def _gpu(index: int, handle: Any, piece: Any, cuda_name: str) -> Gpu:
    try:
        total, used = _memory_gib(piece)
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_NOT_SUPPORTED:
            raise
        total, used = psutil.virtual_memory().total / GIB, 0.0  # It shares the host's memory, as a GB10 does.
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    words = _optional(pynvml.nvmlDeviceGetCpuAffinity, handle, ((os.cpu_count() or 1) + 63) // 64) or []
    working = _optional(pynvml.nvmlDeviceGetComputeRunningProcesses, piece) or []
    return Gpu(
        index=index,
        name=pynvml.nvmlDeviceGetName(piece),
        memory_gib=total,
        capability=major + minor / 10,
        used_gib=used,
        busy=used > max(_IDLE_SHARE * total, 1.5) or any((p.usedGpuMemory or 0) > GIB / 4 for p in working),
        cores=tuple(64 * place + bit for place, word in enumerate(words) for bit in range(64) if word >> bit & 1),
        cuda_name=cuda_name,
        reports_power=_optional(pynvml.nvmlDeviceGetPowerUsage, piece) is not None,
        uuid=pynvml.nvmlDeviceGetUUID(piece),
    )


def _distance(one: Any, other: Any) -> int:
    link = _optional(pynvml.nvmlDeviceGetP2PStatus, one, other, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
    if link == pynvml.NVML_P2P_STATUS_OK:
        return NVLINK
    level = _optional(pynvml.nvmlDeviceGetTopologyCommonAncestor, one, other)
    if level is None or level > pynvml.NVML_TOPOLOGY_NODE:
        return FAR
    return SAME_SWITCH if level <= pynvml.NVML_TOPOLOGY_MULTIPLE else SAME_NUMA_NODE


def _reading(handle: Any) -> Reading:
    use = _optional(pynvml.nvmlDeviceGetUtilizationRates, handle)
    memory = _optional(_memory_gib, handle)
    power_mw = _optional(pynvml.nvmlDeviceGetPowerUsage, handle)
    clock = _optional(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_SM)
    top_clock = _optional(pynvml.nvmlDeviceGetMaxClockInfo, handle, pynvml.NVML_CLOCK_SM)
    reasons = _optional(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle) or 0
    return Reading(
        busy=None if use is None else use.gpu / 100,
        memory_busy=None if use is None else use.memory / 100,
        used_gib=None if memory is None else memory[1],
        power_w=None if power_mw is None else power_mw / 1000,
        clock_share=clock / top_clock if clock and top_clock else None,
        throttled=[name for name, bits in _THROTTLES.items() if reasons & bits],
        pids=[process.pid for process in _optional(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or []],
    )
