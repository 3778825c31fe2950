import importlib.util
import sys

import numpy as np
import pytest

from autotune.bench.ray.cluster import Cluster
from autotune.engines import ENGINES
from autotune.engines.base import Setting
from autotune.engines.space import Overrides, build_space
from autotune.errors import AutotuneError, InputError
from autotune.measure.client.prober import LaunchError
from autotune.measure.runtime.server import wait_for_memory
from autotune.sizing import hardware
from autotune.sizing.cards import card_of_type
from autotune.sizing.model import read_model
from autotune.sizing.roofline import Lengths, load_curve
from autotune.study.prepare.preflight import check_host
from tests.standin.lab import CONFIG, ROOT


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


@pytest.mark.parametrize("visible", [None, "0", "GPU-0abc", "MIG-0-2"])
def test_mig_in_a_container_gives_the_slices_memory(declare, visible):
    declare([{"memory_error": "NO_PERMISSION", "slices": [None, None, {"gib": 9.5}]}])
    machine = hardware.survey({"CUDA_VISIBLE_DEVICES": visible} if visible else {})
    (gpu,) = machine.gpus
    assert (gpu.cuda_name, gpu.memory_gib, gpu.reports_power) == ("MIG-0-2", 9.5, False)
    assert not machine.card(gpu).known, "a slice has not the speed of its card"


def test_a_busy_neighbour_slice_does_not_hold_up_a_launch(declare):
    def neighbour_uses(gib, own_gib=0):
        slices = [{"gib": 39, "used_gib": gib}, {"gib": 9.5}, {"gib": 19, "used_gib": own_gib}]
        declare([{"used_gib": gib + own_gib, "slices": slices}])

    neighbour_uses(20)
    (gpu,) = hardware.survey({}).gpus
    assert (gpu.cuda_name, gpu.busy) == ("MIG-0-2", False), "the largest idle slice"
    neighbour_uses(35)
    wait_for_memory((gpu,), timeout_s=0)
    neighbour_uses(35, own_gib=5)
    with pytest.raises(LaunchError, match=r"5\.0 GiB in use"):
        wait_for_memory((gpu,), timeout_s=0)


def test_whole_gpus_come_before_slices_and_a_card_without_any_is_an_error(declare):
    declare([{"slices": [{"gib": 9.5}]}, {}, {}])
    assert [gpu.cuda_name for gpu in hardware.survey({}).gpus] == ["1", "2"]
    declare([{"slices": []}])
    with pytest.raises(AutotuneError, match="no slice is visible"):
        hardware.survey({})


def test_only_a_gpu_without_memory_of_its_own_is_given_the_hosts(declare):
    declare([{"memory_error": "NOT_SUPPORTED"}])
    machine = hardware.survey({})
    assert machine.gpus[0].memory_gib == machine.ram_gib
    declare([{"memory_error": "NO_PERMISSION"}])
    with pytest.raises(AutotuneError, match="NVML fails"):
        hardware.survey({})


@pytest.mark.parametrize(
    ("visible", "expected"),
    [(None, {0: "0", 2: "GPU-2abc-0000"}), ("0", {0: "0"}), ("1", {2: "GPU-2abc-0000"}), ("0,GPU-1abc", {0: "0"})],
)
def test_a_denied_gpu_is_passed_over_as_cuda_does(declare, visible, expected):
    declare([{}, {"denied": True}, {}])
    machine = hardware.survey({"CUDA_VISIBLE_DEVICES": visible} if visible else {})
    assert {gpu.index: gpu.cuda_name for gpu in machine.gpus} == expected
    assert "GPU 1 of" in check_host(machine, 1)[0]
    declare([{"denied": True}])
    with pytest.raises(AutotuneError, match="NVML fails"):
        hardware.survey({})


@pytest.mark.parametrize(
    ("pairs", "linked"),
    [("aaaa", [2, 4]), ("aabb", [2]), ("aabc", []), ("abcd", []), ("aaaabbbb", [2, 4]), ("aa", [2])],
)
@pytest.mark.parametrize("name", ["NVIDIA H100 NVL", "NVIDIA RTX A6000"])
def test_nvlink_counts_only_for_the_groups_that_it_joins(declare, name, pairs, linked):
    declare([{"name": name, "pair": pair} for pair in pairs])
    card, sizes = Cluster(None).recruit({}, None)[0].card, [size for size in (2, 4, 8) if size <= len(pairs)]
    assert [size for size in sizes if card.among(size).has_nvlink] == linked
    space = build_space(ENGINES["vllm"], Setting(read_model(CONFIG), card, "0.35.0"), len(pairs), Overrides())
    assert ("pipeline-parallel-size" in space.knobs) == (linked != sizes)


def test_bridged_cards_have_the_speeds_of_nvlink_only_within_a_bridge(declare):
    def tpot_ms(pairs, tp, gpus=None):
        declare([{"pair": pair} for pair in pairs])
        setting = Setting(read_model(CONFIG), Cluster(None).recruit({}, gpus)[0].card, "0.35.0")
        shape = ENGINES["vllm"].shape({"tensor-parallel-size": tp}, setting)
        return load_curve(setting.model, setting.card, shape, Lengths(1024, 256), 50, np.array([32.0])).tpot_ms[0]

    assert tpot_ms("aabb", 2) == tpot_ms("abbc", 2, gpus=2) == tpot_ms("aaaa", 2) < tpot_ms("abcd", 2)
    assert tpot_ms("aabb", 4) == tpot_ms("abcd", 4) > tpot_ms("aaaa", 4)


def test_asking_for_gpus_where_there_are_none_says_so(declare, monkeypatch):
    declare({"error": hardware.pynvml.NVML_ERROR_LIBRARY_NOT_FOUND})
    monkeypatch.setattr(hardware, "has_nvidia_hardware", lambda: False)
    with pytest.raises(InputError, match=r"No NVIDIA GPU is visible.*--gpus 0"):
        Cluster(None).recruit({}, 8)


def test_hyperthreads_are_known_by_their_core(tmp_path):
    for thread, siblings in enumerate(["0,2", "1,3", "0,2", "1,3", "4-5", "4-5"]):
        (folder := tmp_path / f"sys/devices/system/cpu/cpu{thread}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(f"{siblings}\n")
    assert hardware.physical_cores(tmp_path) == {0: 0, 1: 1, 2: 0, 3: 1, 4: 4, 5: 4}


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
