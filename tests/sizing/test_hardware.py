import importlib.util
import sys

import pytest

from autotune.bench.ray.cluster import Cluster
from autotune.errors import AutotuneError, InputError
from autotune.measure.prober import LaunchError
from autotune.measure.server import wait_for_memory
from autotune.sizing import hardware
from autotune.sizing.cards import card_of_type
from tests.standin.lab import ROOT


@pytest.fixture
def declare(lab, monkeypatch):
    spec = importlib.util.spec_from_file_location("standin_nvml", ROOT / "tests/standin/nvml/pynvml.py")
    monkeypatch.setitem(sys.modules, "standin_nvml", nvml := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(nvml)
    monkeypatch.setattr(hardware, "pynvml", nvml)
    monkeypatch.setenv("STANDIN_GPUS", lab.environment["STANDIN_GPUS"])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return lab.gpus


@pytest.mark.parametrize(
    ("visible", "expected"), [("3,1", [1, 3]), ("GPU-2abc", [2]), ("0,9,1", [0]), ("", []), ("-1", [])]
)
def test_cuda_visible_devices_is_honoured(declare, visible, expected):
    declare(4)
    assert [gpu.index for gpu in hardware.survey({"CUDA_VISIBLE_DEVICES": visible}).gpus] == expected


def test_broken_nvml_beside_gpus_is_an_error_and_not_the_cpu(declare, monkeypatch):
    declare({"error": hardware.pynvml.NVML_ERROR_LIBRARY_NOT_FOUND})
    monkeypatch.setattr(hardware, "has_nvidia_hardware", lambda: False)
    assert hardware.survey({}).gpus == []
    monkeypatch.setattr(hardware, "has_nvidia_hardware", lambda: True)
    with pytest.raises(AutotuneError, match="NVML fails"):
        hardware.survey({})


def test_a_gpu_is_found_on_the_pci_bus_without_a_driver(tmp_path):
    device = tmp_path / "sys/bus/pci/devices/0000:01:00.0"
    device.mkdir(parents=True)
    (device / "vendor").write_text("0x10de\n")
    (device / "class").write_text("0x040300\n")
    assert not hardware.has_nvidia_hardware(tmp_path), "an NVIDIA sound device is no GPU"
    (device / "class").write_text("0x030200\n")
    assert hardware.has_nvidia_hardware(tmp_path)


def test_unsupported_fields_are_none(declare):
    declare([{"bare": True}, {"throttle": 0x20, "mask": 0b110}])
    bare, full = hardware.read_gpus([0, 1])
    assert (bare.busy, bare.power_w, bare.clock_share, bare.used_gib) == (None, None, None, 0)
    assert (full.busy, full.power_w, full.clock_share, full.throttled) == (0.9, 500, 0.9, ["heat"])
    machine = hardware.survey({})
    assert (machine.gpus[1].cores, machine.distances[0, 1]) == ((1, 2), hardware.FAR)
    assert not machine.card(machine.gpus[1]).has_nvlink


def test_a_study_takes_free_gpus_of_one_model(declare):
    declare([{"used_gib": 40}, {"name": "NVIDIA L4", "gib": 22}, {}, {"pids": [7]}, {}])
    cluster = Cluster(None)
    assert [gpu.index for gpu in cluster.recruit({}, None)[0].gpus] == [2, 4]
    assert cluster.notes == ["Left alone: GPU 0 (in use), GPU 1 (NVIDIA L4), GPU 3 (in use)."]
    with pytest.raises(AutotuneError, match="2 are free"):
        Cluster(None).recruit({}, 4)


def test_a_launch_waits_for_gpu_memory_to_return(declare):
    gpus = tuple(hardware.survey({}).gpus)
    wait_for_memory(gpus, timeout_s=0)
    declare([{"used_gib": 30}])
    with pytest.raises(LaunchError, match=r"30\.0 GiB in use"):
        wait_for_memory(gpus, timeout_s=0)


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("Tesla T4", "T4"),
        ("v100-32gb", "V100-32GB"),
        ("Tesla V100S-PCIE-32GB", "V100S-32GB"),
        ("L20-2-PCIE-48GB-48GB-L-H-V", "L20"),
        ("rtx4090", "RTX 4090"),
        ("NVIDIA GeForce RTX 4060 Laptop GPU", "RTX 4060 Laptop"),
        ("NVIDIA A100-SXM4-40GB", "A100-40GB"),
        ("a100_80g", "A100-80GB"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("h100-pcie", "H100-PCIe"),
        ("b200", "B200"),
    ],
)
def test_cards_are_known_by_their_usual_spellings(spelling, name):
    assert card_of_type(spelling).name == name


def test_another_card_is_described_by_a_file(tmp_path):
    with pytest.raises(InputError, match="YAML file"):
        card_of_type("RTX 4090 Laptop")
    (file := tmp_path / "card.yaml").write_text(
        "Name: X1\nmemory-gib: 30\nbandwidth_gb_s: 900\ntflops: 99\ncapability: 8.9"
    )
    assert card_of_type(str(file)).memory_gib == 30
