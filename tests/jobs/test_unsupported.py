"""What autotune cannot tune yet, `run` and `plan` refuse and `doctor` names."""

import pytest

from autotune.engines import unsupported
from autotune.errors import InputError
from tests.cli.test_main import invoke
from tests.standin.lab import write_model

NIXL = """--kv-transfer-config '{"kv_connector": "NixlConnector", "kv_role": "kv_both"}'"""


@pytest.mark.parametrize(
    ("command", "card", "said"),
    [
        ("vllm serve MODEL -tp 16 --nnodes 2", "H100", "several machines"),
        ("sglang serve --model-path MODEL --nnodes 2 --node-rank 0", "H100", "several machines"),
        ("vllm serve MODEL -dp 16 --data-parallel-size-local 8", "H100", "several machines"),
        ("sglang serve --model-path MODEL --disaggregation-mode decode", "H100", "split between servers"),
        ("lmdeploy serve api_server MODEL --role Prefill", "H100", "split between servers"),
        (f"vllm serve MODEL {NIXL}", "H100", "KV connector NixlConnector"),
        ("vllm serve MODEL", "MI300X", "from AMD"),
        ("vllm serve MODEL", "gaudi3", "from Intel"),
        ("docker run rocm/vllm:latest vllm serve MODEL", "H100", "from AMD"),
    ],
)
def test_each_command_says_so(tmp_path, command, card, said):
    command = command.replace("MODEL", str(write_model(tmp_path)))
    for job in ["plan"], ["run", "--dry-run"]:
        with pytest.raises(InputError, match=f"{said}.*cannot tune yet"):
            invoke(*job, "--baseline", command, "--gpu-type", card)
    diagnosis = " ".join(invoke("doctor", "--command", command, "--gpu-type", card).stdout.split())
    assert said in diagnosis and "No fault" not in diagnosis and "autotune run --model" not in diagnosis


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        ({"nnodes": 1, "role": "Hybrid", "disaggregation-mode": "null"}, ["H100"]),
        ({"data-parallel-size": 4, "data-parallel-size-local": 4}, ["acme/vllm:0.33.0-linux-amd64"]),
        ({"kv-transfer-config": '{"kv_connector": "OffloadingConnector"}'}, ["acme/inputs-gemini-20:1"]),
    ],
)
def test_an_ordinary_replica_passes(flags, names):
    assert unsupported.unsupported(flags, names, is_here=False) is None


@pytest.mark.parametrize(("gib", "is_refused"), [(192, True), (2, False)])
def test_a_machine_with_amd_cards_is_not_tuned_as_one_without_a_gpu(tmp_path, monkeypatch, gib, is_refused):
    monkeypatch.setattr(unsupported, "_ROOT", tmp_path)
    for name, text in {"dev/kfd": "", "sys/class/drm/card1/device/mem_info_vram_total": f"{gib << 30}\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert bool(unsupported.unsupported({}, [], is_here=True)) == is_refused
