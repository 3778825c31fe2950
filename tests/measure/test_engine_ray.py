"""What an engine that would start a Ray of its own is given. The stand-in starts none."""

from pathlib import Path

import pytest

from autotune.engines import ENGINES
from autotune.engines.launch import Launch
from autotune.engines.space import Overrides, build_space
from autotune.measure.runtime.engine_ray import may_start_ray
from tests.containers.test_runtime import inside, ready, served
from tests.engines.sampling import setting
from tests.measure.test_client import serving

CONFINED = {"RAY_ADDRESS": "local", "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def test_lmdeploy_keeps_its_own_executor():
    engine, own = ENGINES["lmdeploy"], {"backend": "pytorch", "tp": 2}
    space = build_space(engine, setting(engine), 4, Overrides(own=own))
    assert space.flags_of(next(space.first_configs())) == own
    assert space.flags_of(space.config({"tp": 4})) == own | {"tp": 4}


@pytest.mark.parametrize(
    ("engine", "flags", "environment", "starts"),
    [
        ("lmdeploy", {"tp": 1}, {}, False),
        ("lmdeploy", {"tp": 2}, {}, True),
        ("lmdeploy", {"dp": 2}, {}, True),
        ("lmdeploy", {}, {"LMDEPLOY_EXECUTOR_BACKEND": "ray"}, True),
        ("vllm", {"tensor-parallel-size": 2}, {"USER": "ray"}, False),
        ("vllm", {"distributed-executor-backend": "ray"}, {}, True),
        ("vllm", {"data-parallel-backend": "ray"}, {}, True),
        ("sglang", {"use-ray": True}, {}, True),
    ],
)
def test_which_launches_may_start_a_ray(engine, flags, environment, starts):
    assert may_start_ray(Launch(engine, "model", flags, {}), environment) == starts


def test_on_the_host_it_gets_a_home_that_holds_the_users_and_keeps_ray_local(lab):
    (kept := lab.path / "user/.cache/kept").parent.mkdir(parents=True)
    kept.write_text("compiled")
    lab.environment |= {"HOME": str(lab.path / "user"), "RAY_ADDRESS": "auto"}
    with serving(lab, "lmdeploy", {"tp": 2}):
        given = lab.events()[0]["environment"]
        home = Path(given["HOME"])
        assert CONFINED.items() <= given.items() and home.stat().st_mode & 0o777 == 0o700
        assert (home / "ray_bootstrap_config.yaml").read_text() == "{}"
        assert (home / ".cache/kept").read_text() == "compiled" and given["TRITON_HOME"] == str(lab.path / "user")
    assert not home.exists() and kept.exists() and list((lab.path / "user").iterdir()) == [kept.parent]


@pytest.mark.slow
def test_in_a_container_the_file_is_mounted_in_its_home(lab, podman):
    with served(lab, ready(lab), {"env:SOME_EXECUTOR_BACKEND": "ray"}) as server:
        server.wait_until_ready()
        given = podman.events()[-1]["environment"]
        assert CONFINED.items() <= given.items() and given["HOME"] == "/root"
        assert inside(podman, "open('/root/ray_bootstrap_config.yaml').read()") == "{}"
