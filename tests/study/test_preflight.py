from dataclasses import replace

import pytest

from autotune.engines import ENGINES
from autotune.engines.locate import Found
from autotune.errors import AutotuneError, InputError
from autotune.records import Installed
from autotune.sizing.hardware import Machine
from autotune.sizing.model import read_model
from autotune.spec.study import StudySpec
from autotune.study.prepare import preflight
from autotune.study.prepare.request import Request
from tests.standin.lab import CONFIG

MACHINE = Machine("host", (0,), 64, shm_free_gib=32, open_files=65536, driver="535.104", cuda=(12, 2))


@pytest.mark.parametrize(
    ("engine", "build", "on_cpu", "said"),
    [
        ("vllm", "12.8", False, None),
        ("vllm", None, True, None),
        ("vllm", "13.0", False, "driver 535.104 supports 12.2"),
        ("vllm", "cpu", False, "built for the CPU"),
        ("vllm", "12.8", True, "there is no GPU"),
        ("lmdeploy", "12.8", True, "needs an NVIDIA GPU"),
    ],
)
def test_an_engines_build_must_suit_the_machine(engine, build, on_cpu, said):
    reason = preflight.unusable(ENGINES[engine], Found(Installed("x", "1"), {}, build), MACHINE, on_cpu)
    assert said in reason if said else reason is None


def test_shared_memory_and_open_files():
    assert preflight.check_host(MACHINE, 8) == []
    cramped = replace(MACHINE, shm_free_gib=0.0625, open_files=1024)
    assert len(preflight.check_host(cramped, 1)) == 2
    with pytest.raises(AutotuneError, match="--ipc=host"):
        preflight.check_host(cramped, 2)


def test_the_context_is_one_requirement_for_both_sides():
    def context(longest=100, **settings):
        model = read_model(CONFIG | {"max_position_embeddings": 131072})
        return Request.of(StudySpec(model="m", **settings)).context(model, longest)

    assert context() == 32768
    assert context(longest=40000) >= 40000
    assert context(baseline="vllm serve m") == 131072
    assert context(baseline="vllm serve m --max-model-len 8K") == context(set=["max-model-len=8192"]) == 8192
    with pytest.raises(InputError, match="both 4096 and 8192"):
        context(baseline="vllm serve m --max-model-len 8192", context=4096)


def test_a_baseline_may_keep_its_flags_in_a_config_file(tmp_path):
    (file := tmp_path / "serve.yaml").write_text(
        "model: m\ntensor_parallel_size: 2\nno-enforce-eager: true\ndtype: half"
    )
    own = Request.of(StudySpec(model="m", baseline=f"vllm serve --config {file} -tp 4")).own
    assert (own.model, own.knobs) == ("m", {"tensor-parallel-size": 4, "enforce-eager": False, "dtype": "half"})
