"""What the engines' source says that a first launch on real GPUs needs."""

import json
import runpy
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from autotune.engines import ENGINES
from autotune.engines.base import Host
from autotune.engines.faults import read_faults
from autotune.engines.fit import assess
from autotune.engines.launch import render
from autotune.engines.space import Overrides, build_space
from autotune.errors import InputError
from autotune.measure.runtime.hub_cache import may_fetch
from autotune.measure.runtime.runtimes import Client, ContainerRuntime, Resources
from autotune.records import Blame, Installed
from autotune.sizing.cards import card_of_type
from autotune.spec.client_request import Chat, ClientRequest
from autotune.spec.command import parse_command
from tests.engines.sampling import EXPERTS, LATENT, setting

VLLM, SGLANG, LMDEPLOY = ENGINES["vllm"], ENGINES["sglang"], ENGINES["lmdeploy"]
TIMEOUT = "VLLM_ENGINE_READY_TIMEOUT_S"


def launch(flags, revision=None, **environment):
    return render("vllm", flags, "org/model", revision, Installed("vllm", VLLM.version, environment=environment))


def space_on(host, engine=VLLM, **config):
    where = replace(setting(engine, **config), host=host)
    return build_space(engine, where, 8, Overrides(context=4096, traffic=frozenset({"conversations"})))


def test_several_front_ends_get_time_to_start_unless_the_user_has_set_that():
    for flags in {"data-parallel-size": 8}, {"api-server-count": 4}:
        assert int(launch(flags).environment[TIMEOUT]) >= 3600
        assert launch(flags, **{TIMEOUT: "900"}).environment[TIMEOUT] == "900"
    assert TIMEOUT not in launch({"tensor-parallel-size": 8}).environment


def test_heads_in_the_checkpoint_are_pinned_with_it():
    def speculation(**fields):
        return json.loads(launch({"speculative-config": json.dumps(fields)}, "abc").flags["speculative-config"])

    assert speculation(method="mtp") == {"method": "mtp", "revision": "abc"}
    assert speculation(method="mtp", revision="own")["revision"] == "own"
    assert "revision" not in speculation(method="mtp", model="org/heads") | speculation(method="ngram")


def test_kv_offload_is_given_its_shared_memory_and_offered_only_where_that_exists():
    assert launch({}).shm_gib == 0
    assert launch({"kv-offloading-size": 125}).shm_gib == 125 + 16
    assert launch({"kv-offloading-size": 125, "data-parallel-size": 2}).shm_gib == 250 + 16
    options, _ = ContainerRuntime(Client("docker", False, {}), "image").options([], {}, Resources(shm_gib=141))
    assert f"--shm-size={141 << 30}" in options
    assert space_on(Host(ram_gib=250)).knobs["kv-offloading-size"].values == [125, None]
    assert space_on(Host(ram_gib=250, shm_gib=100)).knobs["kv-offloading-size"].values == [98, None]
    assert "kv-offloading-size" not in space_on(Host(ram_gib=250, shm_gib=2)).knobs


@pytest.mark.parametrize(
    ("engine", "missing", "word"),
    [
        (VLLM, {"deep_ep"}, "deepep"),
        (SGLANG, {"deep_ep"}, "deepep"),
        (VLLM, {"nvcc"}, "deep_gemm"),
        (VLLM, {"nvcc", "flashinfer_cubin"}, "flashinfer"),
        (VLLM, {"flashinfer"}, "flashinfer"),
    ],
)
def test_only_backends_that_the_install_has_are_offered(engine, missing, word):
    assert word in str(space_on(Host(), engine, **LATENT).searched).lower()
    assert word not in str(space_on(Host(missing=frozenset(missing)), engine, **LATENT).searched).lower()


def test_low_latency_all_to_all_keeps_to_its_small_steps():
    space = space_on(Host(), **LATENT)
    names = "data-parallel-attention", "low-latency-all-to-all"
    config = space.config({name: space.knobs[name].values[1] for name in names})
    assert (config.knobs["all2all-backend"], config.knobs["max-num-batched-tokens"]) == ("deepep_low_latency", 256)
    assert not assess(VLLM, config.knobs, space.setting, 8).ruled_out
    assert "no room" in assess(VLLM, config.knobs | {"max-num-batched-tokens": 512}, space.setting, 8).ruled_out


@pytest.mark.parametrize(
    ("engine", "version", "fits"), [(VLLM, "0.32", True), (VLLM, "0.20", False), (SGLANG, None, False)]
)
def test_only_an_engine_that_refines_fp8_blocks_cuts_narrow_experts_eight_ways(engine, version, fits):
    config = EXPERTS | {"moe_intermediate_size": 1536, "quantization_config": LATENT["quantization_config"]}
    fit = assess(engine, {engine.roles["tp"]: 8}, setting(engine, version=version, **config), 8)
    assert fit.ruled_out is None if fits else "quantization blocks" in fit.ruled_out


@pytest.mark.parametrize(
    ("knobs", "gpus"),
    [
        ({"dp": 8}, 8),
        ({"dp": 2, "tp": 2}, 4),
        ({"dp": 8, "tp": 8}, 8),
        ({"tp": 8, "cp": 2}, 8),
        ({"backend": "pytorch", "ep": 4}, 4),
        ({"backend": "pytorch", "dp": 2, "tp": 4}, 4),
    ],
)
def test_lmdeploys_gpus_are_counted(knobs, gpus):
    assert LMDEPLOY.shape(knobs, setting(LMDEPLOY, **EXPERTS)).gpus == gpus


def test_a_bare_sglang_command_is_refused_since_it_may_run_a_recipe():
    with pytest.raises(InputError, match="--dry-run"):
        SGLANG.understand(parse_command("sglang serve org/model"))
    for command in "sglang serve org/model --port 1", "sglang serve org/model --api-key k", "sglang serve /models/m":
        assert SGLANG.understand(parse_command(command)).knobs == {}


@pytest.mark.parametrize("engine", ENGINES.values(), ids=ENGINES)
def test_a_request_without_settings_leaves_sampling_to_the_server(engine):
    assert not {"temperature", "top_k"} & engine.request("m", ClientRequest([1], 2))[1].keys()


def test_lmdeploy_gets_requests_in_the_words_that_it_takes():
    tools = Chat((), ({"type": "function"},))
    assert (
        LMDEPLOY.request("m", ClientRequest(tools, 2, settings={"top_k": -1}))[1].items()
        >= {"top_k": 0, "tool_choice": "none"}.items()
    )
    assert LMDEPLOY.request("m", ClientRequest([1], 2, settings={"temperature": 0}))[1]["top_k"] == 1
    assert "tool_choice" not in SGLANG.request("m", ClientRequest(tools, 2))[1]


def test_the_caches_size_is_read_from_after_the_warm_up():
    log = "Available KV cache memory: 60.50 GiB\nExtended KV cache to 30000 blocks (59.41 GiB).\n"
    assert VLLM.read_log(log).kv_cache_gib == 59.41


@pytest.mark.parametrize(
    ("flags", "fetches"),
    [
        ({"speculative-config": '{"method":"ngram","num_speculative_tokens":4}'}, False),
        ({"tokenizer-mode": "auto", "enable-lora": True, "trust-remote-code": False}, False),
        ({"speculative-config": '{"model":"/models/org/head"}', "lora-modules": ["a=./adapters/a"]}, False),
        ({"speculative-config": '{"model":"org/head"}'}, True),
        ({"lora-modules": ["sql=org/adapter"]}, True),
        ({"trust-remote-code": True}, True),
    ],
)
def test_only_a_launch_that_names_more_on_the_hub_may_go_there(flags, fetches):
    assert may_fetch(flags) == fetches


@pytest.mark.parametrize(
    ("image", "version"),
    [
        ("vllm/vllm-openai:v0.33.0@sha256:1.2.3", "0.33.0"),
        ("registry.example:5000/team/serving:cuda12.8.1-0.32.0", "0.32.0"),
        ("team/vllm:0.18.1", "0.18.1"),
        ("team/vllm:25.09.1-py3", None),
        ("10.0.0.1:5000/vllm", None),
    ],
)
def test_a_release_is_read_from_any_publishers_tag(image, version):
    assert VLLM.version_in(image) == version


@pytest.mark.parametrize(
    ("name", "other"),
    [("NVIDIA H200 NVL", "H200"), ("NVIDIA H800 PCIe", "H800"), ("NVIDIA A800 80GB PCIe", "A800-SXM4-80GB")],
)
def test_a_pcie_card_does_not_get_its_sxm_namesakes_figures(name, other):
    card, sxm = card_of_type(name), card_of_type(other)
    assert card.tflops * card.bandwidth_gb_s < sxm.tflops * sxm.bandwidth_gb_s
    assert sxm.has_nvlink and not card.has_nvlink


def test_mxfp4_experts_are_padded_as_the_kernels_do():
    """The shape of gpt-oss-120b, for which vLLM 0.11.2 logged 65.97 GiB (blog.huikang.dev, 28 December 2025)."""
    config = {"model_type": "gpt_oss", "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36}
    config |= {"num_attention_heads": 64, "head_dim": 64, "num_local_experts": 128, "num_experts_per_tok": 4}
    where = setting(VLLM, **config, vocab_size=201088, quantization_config={"quant_method": "mxfp4"})
    assert VLLM.memory({}, where).weights_gib == pytest.approx(65.97, rel=0.02)


def test_a_start_that_vllm_gave_up_on_is_not_the_configurations_fault():
    log = "TimeoutError: Timed out waiting for engine core processes to start. Waited 600s"
    assert read_faults(log, [VLLM])[0].blame is Blame.ENVIRONMENT


def test_a_rank_that_was_too_busy_for_new_limits_undoes_the_others_word(tmp_path, monkeypatch):
    class Scheduler:
        max_num_active_reqs = max_num_scheduled_tokens = 512
        scheduler_config = SimpleNamespace(max_num_batched_tokens=512, max_num_seqs=512, async_scheduling=False)

        def __init__(self, vllm_config):
            self.running = []

        def add_request(self, request):
            self.running.append(request)

    for module in "scheduler", "async_scheduler":
        classes = SimpleNamespace(Scheduler=Scheduler, AsyncScheduler=Scheduler)
        monkeypatch.setitem(sys.modules, f"vllm.v1.core.sched.{module}", classes)
    dials = VLLM.dials(tmp_path)
    monkeypatch.setenv("AUTOTUNE_LIMITS", dials.environment({})["AUTOTUNE_LIMITS"])
    live = runpy.run_path(str(dials.plugins[0] / "autotune_scheduler.py"))["LiveScheduler"]
    idle, busy = live(Scheduler), live(Scheduler)
    busy.add_request("left over")
    dials.turn({"max-num-seqs": 8}, None)
    idle.add_request("first")
    assert dials.hold()
    monkeypatch.setattr("os.getpid", lambda: 0)
    busy.add_request("second")
    assert not dials.hold()
