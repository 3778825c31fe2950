"""A trial touches nothing outside its study, and its export keeps what the trial left out."""

import json
import random
import tempfile

import pytest

from autotune.engines import ENGINES
from autotune.engines.isolation import check_isolation, isolated_environment, isolated_flags
from autotune.engines.launch import render
from autotune.errors import InputError
from autotune.measure.client.prober import LaunchError
from autotune.measure.runtime.server import Order, Server
from autotune.records import Installed
from tests.engines.sampling import sampled_flags

VLLM = ENGINES["vllm"]
OUTWARD = {
    "vllm": "ssl-keyfile ssl-certfile enable-ssl-refresh otlp-traces-endpoint collect-detailed-traces kv-events-config "
    "ec-events-config.endpoint kv-transfer-config kv-offloading-backend data-parallel-address data-parallel-rpc-port "
    "profiler-config log-config-file uds device-ids compilation-config.debug_dump_path env:VLLM_PORT "
    "env:VLLM_LOGGING_CONFIG_PATH env:VLLM_DP_MASTER_IP env:VLLM_DEBUG_DUMP_PATH env:LMCACHE_CONFIG_FILE",
    "lmdeploy": "proxy-url ssl dist-init-addr kv-transfer-config env:LMDEPLOY_LOG_FILE env:LMDEPLOY_DIST_MASTER_ADDR",
    "sglang": "ssl-certfile enable-trace otlp-traces-endpoint kv-events-config crash-dump-folder log-requests-target "
    "export-metrics-to-file-dir hicache-storage-backend enable-lmcache encoder-register-urls nccl-port base-gpu-id "
    "env:SGLANG_TORCH_PROFILER_DIR env:MOONCAKE_MASTER env:PROMETHEUS_MULTIPROC_DIR env:OTEL_EXPORTER_OTLP_ENDPOINT",
}


@pytest.mark.parametrize("name", OUTWARD)
def test_what_reaches_outside_is_left_out_of_a_launch_and_named(name, lab):
    engine, installed = ENGINES[name], Installed(str(lab.engine(name)), ENGINES[name].version)
    asked = dict.fromkeys(OUTWARD[name].split(), "production")
    launch = render(name, asked | {"env:KEPT": "1"}, "model", None, installed)
    with tempfile.TemporaryFile() as log:
        server = Server(Order(launch, installed, lab.environment | {"NCCL_DEBUG_FILE": "production"}, 30), log)
        try:
            server.wait_until_ready()
            (process, *_) = server.process.members()
            seen = process.environ()
        finally:
            server.stop()
    assert "production" not in [*server.command, *seen.values()] and seen["KEPT"] == "1"

    (note,) = check_isolation(engine, launch.flags, launch.environment)
    exported = " ".join([*launch.argv(name), *launch.environment])
    for knob in (each.removeprefix("env:") for each in asked):
        assert knob in note and knob in exported


def test_a_json_flag_loses_only_its_outward_fields():
    flags = {"compilation-config": json.dumps({"mode": 3, "cache_dir": "/shared", "debug_dump_path": "/dumps"})}
    assert isolated_flags(VLLM, flags) == {"compilation-config": '{"mode":3}'}
    assert "a part of --compilation-config" in check_isolation(VLLM, flags, [])[0]


@pytest.mark.parametrize("engine", ENGINES.values(), ids=ENGINES)
def test_nothing_that_is_tuned_is_left_out(engine):
    for flags in sampled_flags(engine, random.Random(0), 20):
        assert isolated_flags(engine, flags) == flags and not check_isolation(engine, flags, engine.environment)
    steering = dict.fromkeys(["VLLM_PP_TRANSPORT", "VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS", "NCCL_P2P_DISABLE"], "1")
    assert isolated_environment(engine, steering) == steering


def test_ranks_that_would_serve_on_the_network_are_refused():
    with pytest.raises(InputError, match="serves on its network address"):
        check_isolation(ENGINES["lmdeploy"], flags := {"backend": "pytorch", "dp": 8, "ep": 8}, [])
    installed = Installed("lmdeploy", "0.18.0")
    with pytest.raises(LaunchError, match="not launched"):  # As a candidate that changes the backend of `--dp 8`.
        Server(Order(render("lmdeploy", flags, "model", None, installed), installed, {}, 30), None)


def test_a_connector_to_the_hosts_own_memory_stays_in_a_trial():
    def connector(**extra):
        return {
            "kv-transfer-config": json.dumps(
                {"kv_connector": "OffloadingConnector", "kv_connector_extra_config": extra}
            )
        }

    assert isolated_flags(VLLM, local := connector(cpu_bytes_to_use=2**30)) == local
    assert isolated_flags(VLLM, connector(secondary_tiers=[{"type": "fs", "root_dir": "/shared"}])) == {}
