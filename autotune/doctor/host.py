"""What the machine and the environment say about a slow or failing engine."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from autotune.engines.locate import Found
from autotune.measure.runtime.device import DeviceSpeed
from autotune.records import Finding
from autotune.sizing.cards import Card
from autotune.sizing.hardware import FAR, Gpu, Machine, Reading
from autotune.spec.deployed.record import Deployed
from autotune.study.prepare.preflight import may_bridge

# A sound card copies at 80 to 90% of its data sheet, and multiplies at 60 to 80%.
_LEAST_BANDWIDTH = 0.6
_LEAST_COMPUTE = 0.4
_LEAST_SHM_GIB = 1
# Hypervisors and clouds add a profile, such as -4Q or single letters, to the card's name.
_VIRTUAL = re.compile(r"\b(GRID|vGPU)\b|-\d+[ABCQ]\b|(-[A-Z]\b){2,}")
_CPU_QUOTA = re.compile(r"limit of cpu|cpus$|cpu[-_]quota|resources\.limits")


def suspects(environment: Mapping[str, str], gpu_name: str, driver: str | None, slow: bool) -> Iterator[Finding]:
    """What is unusual about a host. None of it is a fault in itself, so it is a warning only beside a slow speed."""
    severity: Literal["warning", "note"] = "warning" if slow else "note"
    if names := sorted(name for name in environment if name.startswith("CUDA_MPS_")):
        remedy = "MPS shares a GPU between processes, and can limit each. Try once without it, alone on the GPU."
        yield Finding("mps", f"NVIDIA MPS is set up, by {' and '.join(names)}.", remedy, severity, "suspected")
    if _VIRTUAL.search(gpu_name):
        remedy = "Ask the provider whether the GPU is shared or limited. An unlicensed vGPU is slowed on purpose."
        yield Finding("virtual_gpu", f"{gpu_name} looks like a virtual GPU's name.", remedy, severity, "suspected")
    if driver and slow:
        remedy = "Check that the CUDA version in nvidia-smi is at least that of the engine's torch."
        yield Finding("driver", f"The driver is {driver}.", remedy, "note", "suspected")


def quota_findings(deployed: Deployed | None, environment: Mapping[str, str], called_slow: bool) -> Iterator[Finding]:
    """A container with a CPU quota still sees all of the host's cores, and torch starts a thread for each."""
    settings = deployed.container.left_out if deployed and deployed.container else []
    if any(map(_CPU_QUOTA.search, settings)) and "OMP_NUM_THREADS" not in environment:
        yield Finding(
            "cpu_quota",
            "The container has a CPU limit and no OMP_NUM_THREADS. torch then starts a thread for each core of the "
            "host, and these use up the quota, so that the whole engine is paused again and again.",
            "Set OMP_NUM_THREADS to the limit or less, or remove the limit. nr_throttled in /sys/fs/cgroup/cpu.stat "
            "shows whether it happens.",
            "warning" if called_slow else "note",
            "suspected",
        )


def machine_findings(
    machine: Machine, readings: Sequence[Reading], found: Found | None, serving: bool
) -> Iterator[Finding]:
    """`serving` means that the engine in question may be what keeps the GPUs busy."""
    cuda_build = found.build if found else None
    if machine.gpus and cuda_build == "cpu":
        yield Finding("no_gpu", "The engine's torch is a CPU build.", "Reinstall it with `autotune engine install`.")
    elif found and machine.cuda and cuda_build and machine.cuda[0] < int(cuda_build.partition(".")[0]):
        yield Finding(
            "driver_mismatch",
            f"Driver {machine.driver} runs CUDA {machine.cuda[0]}, and the engine's torch needs {cuda_build}.",
            "Update the driver, use CUDA's forward compatibility, or install a build of the engine for it.",
            "note" if may_bridge(found, machine) else "error",
        )
    if (busy := [gpu for gpu in machine.gpus if gpu.busy]) and not serving:
        used = ", ".join(f"GPU {gpu.index} has {gpu.used_gib:.1f} GiB in use" for gpu in busy)
        remedy = "Unless that is the engine itself, stop it or choose other GPUs. The doctor does not time a busy GPU."
        yield Finding("gpu_busy", f"{used}.", remedy, "warning" if len(busy) == len(machine.gpus) else "note")
    for gpu, reading in zip(machine.gpus, readings, strict=False):
        # A busy GPU at its power cap is working as designed.
        if reasons := [reason for reason in reading.throttled if reason != "power cap"]:
            evidence = f"GPU {gpu.index} is slowed by {' and '.join(reasons)}."
            yield Finding("throttled", evidence, "Check its cooling and its power supply.", "warning")
    if len(machine.gpus) > 1 and machine.shm_free_gib < _LEAST_SHM_GIB:
        evidence = f"/dev/shm has {machine.shm_free_gib * 1024:.0f} MiB free, and several GPUs talk through it."
        yield Finding("shared_memory", evidence, "Start the container with --ipc=host.", "warning", "suspected")
    if far := sorted(pair for pair, distance in machine.distances.items() if distance == FAR):
        evidence = f"GPUs {far[0][0]} and {far[0][1]} reach each other only across CPU sockets."
        yield Finding("topology", evidence, "Keep each replica on GPUs of one socket.", "note")
    if machine.wsl and machine.gpus:
        remedy = "Windows shares the GPU and may move its memory to RAM, so expect noise. Trust only repeated runs."
        yield Finding("wsl", "This is WSL2.", remedy, "note")


def device_finding(gpu: Gpu, card: Card, speed: DeviceSpeed) -> Finding:
    seen = f"GPU {gpu.index} ({gpu.name}) copies {speed.bandwidth_gb_s:,.0f} GB/s and does {speed.tflops:,.0f} TFLOPS"
    if not card.known:
        return Finding(
            "device_speed", f"{seen}.", "Compare that with the card's data sheet, which autotune lacks.", "note"
        )
    bandwidth, compute = speed.bandwidth_gb_s / card.bandwidth_gb_s, speed.tflops / card.tflops
    seen += f": {bandwidth:.0%} and {compute:.0%} of its data sheet."
    if bandwidth >= _LEAST_BANDWIDTH and compute >= _LEAST_COMPUTE:
        return Finding("device_speed", seen, "The GPU itself is sound, so look elsewhere.", "note")
    remedy = "No engine flag will help. Check the power limit, clocks and cooling, and whether the GPU is shared."
    return Finding("slow_device", seen, remedy, "warning")
