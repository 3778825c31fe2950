import gzip
import json
import re
import shlex
import socket
import threading
import time
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import msgspec
import pytest
from typer.testing import CliRunner

from autotune.cli.main import app
from autotune.doctor.diagnosis import describe
from autotune.engines.help import Flag
from autotune.engines.locate import Found
from autotune.errors import AutotuneError, InputError
from autotune.jobs import doctor as job
from autotune.jobs.doctor import doctor
from autotune.measure.runtime.device import DeviceSpeed
from autotune.records import Installed
from autotune.sizing.hardware import Gpu, Machine, Reading
from autotune.spec.study import StudySpec
from tests.standin.lab import ROOT


def dense(family, hidden, layers, heads, kv_heads, width, vocabulary, context, **more):
    names = "hidden_size num_hidden_layers num_attention_heads num_key_value_heads intermediate_size vocab_size"
    sizes = dict(zip(names.split(), (hidden, layers, heads, kv_heads, width, vocabulary), strict=True))
    return {"model_type": family, "max_position_embeddings": context, **sizes, **more}


MODELS = {
    "qwen2.5-1.5b": dense("qwen2", 1536, 28, 12, 2, 8960, 151936, 32768, tie_word_embeddings=True),
    "qwen2.5-7b": dense("qwen2", 3584, 28, 28, 4, 18944, 152064, 32768),
    "qwen3-8b": dense("qwen3", 4096, 36, 32, 8, 12288, 151936, 40960),
    "qwen3-32b": dense("qwen3", 5120, 64, 64, 8, 25600, 151936, 40960, head_dim=128),
    "command-r-plus": dense("cohere", 12288, 64, 96, 8, 33792, 256000, 131072, torch_dtype="float16"),
    "deepseek-vl2": {
        "language_config": dense("deepseek_v2", 2560, 30, 32, 32, 12288, 129280, 4096, v_head_dim=128)
        | {"moe_intermediate_size": 1536, "n_routed_experts": 72, "n_shared_experts": 2}
        | {"num_experts_per_tok": 6, "first_k_dense_replace": 1}
    },
}
BARE = Machine("host", (0, 1), 64, 32, 4096)
GPUS = [Gpu(index, "NVIDIA H100 80GB HBM3", 79.19, 9.0, cuda_name=str(index)) for index in range(2)]
VL2 = (
    "lmdeploy serve api_server deepseek-vl2 --tp 4 --dtype float16 --backend pytorch --max-batch-size 64 "
    "--cache-max-entry-count 0.99 --session-len 32768 --eager-mode --quant-policy 8"
)


def absent(*_):
    raise AutotuneError("It is not here. Fetch it.")


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    """Models as folders, and neither a hub, a GPU nor an engine."""
    monkeypatch.chdir(tmp_path)
    for name, config in MODELS.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    locate = job.hub.locate
    monkeypatch.setattr(job.hub, "locate", lambda name, _: locate(name) if name in MODELS else absent())
    monkeypatch.setattr(job, "survey", lambda _: BARE)
    monkeypatch.setattr(job, "find", absent)


@pytest.fixture
def logged(tmp_path):
    def write(text):
        (tmp_path / "engine.log").write_text(text)
        return tmp_path / "engine.log"

    return write


def found(diagnosis):
    return {finding.cause: finding for finding in diagnosis.findings}


def alarms(diagnosis):
    return [finding.cause for finding in diagnosis.findings if finding.severity != "note"]


def test_hundreds_of_times_too_slow_points_at_the_environment_and_claims_no_cause():
    diagnosis = doctor(
        command="CUDA_MPS_PIPE_DIRECTORY=/tmp/mps NVIDIA_DRIVER_VERSION=535 vllm serve qwen2.5-7b",
        gpu_type="L20-2-PCIE-48GB-48GB-L-H-V",
        observed_tok_per_s=0.08,
        gpu_use=5,
    )
    first, *others = diagnosis.findings
    assert first.cause == "environment" and "No flag" in first.remedy
    assert 1 / 1000 < diagnosis.share_of_ceiling < 1 / 500
    assert {(other.cause, other.basis) for other in others} == {
        (cause, "suspected") for cause in ("mps", "virtual_gpu", "driver")
    }
    assert diagnosis.study is None


def test_five_prompts_on_four_v100s():
    diagnosis = doctor(command=VL2, gpu_type="V100S", gpus=4, input_tokens=2048, output_tokens=200, concurrency=5)
    assert found(diagnosis).keys() >= {"eager_mode", "interconnect", "too_little_load", "memory_fraction_irrelevant"}
    assert "PCIe" in found(diagnosis)["interconnect"].evidence
    words = shlex.split(diagnosis.study)
    assert words[:2] == ["autotune", "run"]
    flags = dict(zip(words[2::2], words[3::2], strict=True))
    assert (flags["--baseline"], flags["--input-tokens"], flags["--gpus"]) == (VL2, "2048", "4")
    assert StudySpec(**{flag[2:].replace("-", "_"): value for flag, value in flags.items()}).concurrency == 5


def test_five_tokens_a_second_on_eight_h100s():
    asked = {"model": "command-r-plus", "gpu_type": "H100", "gpus": 8, "observed_tok_per_s": 5}
    diagnosis = doctor(**asked, target_tok_per_s=50)
    assert diagnosis.share_of_ceiling == pytest.approx(0.04, abs=0.003)
    assert list(found(diagnosis)) == ["far_below_ceiling", "target_within_reach"]
    assert "--objective latency" in diagnosis.study
    assert "target_doubtful" in found(doctor(**asked, target_tok_per_s=120))
    assert "target_out_of_reach" in found(doctor(**asked, target_tok_per_s=200))


def test_a_higher_batch_cap_lowers_the_memory_in_use():
    command = "vllm serve qwen3-32b -tp 4 --max-model-len 2048 --max-num-seqs 512"
    diagnosis = doctor(command=command, gpu_type="4090", gpus=4, engine_version="0.6.6")
    assert found(diagnosis)["batch_cap_costs_cache"].basis == "suspected"
    memory = diagnosis.memory
    for mode in ("graphs", "eager"):
        assert memory[f"batch 512, {mode}"].kv_cache_gib < memory[f"batch 256, {mode}"].kv_cache_gib - 1
    assert memory["batch 512, eager"].graphs_gib == 0 < memory["batch 512, graphs"].graphs_gib


def test_single_cold_runs_cannot_tell():
    diagnosis = doctor(
        command="vllm serve qwen2.5-1.5b --max-model-len 8192 --no-enable-prefix-caching",
        gpu_type="RTX 4060 Laptop",
        speed_ups=[0.14, 0.6, 1.05],
    )
    assert alarms(diagnosis) == ["noise"]
    assert "--workload rag" in diagnosis.study and "--no-enable-prefix-caching" in diagnosis.study


@pytest.mark.parametrize(
    ("cause", "command", "more"),
    [
        ("slow_quantization_kernel", "vllm serve org/awq --quantization awq", {"engine_version": "0.9.2"}),
        ("eager_mode", "vllm serve org/model --enforce-eager", {}),
        ("eager_mode", "vllm serve qwen3-8b -O0", {"gpu_type": "H100"}),
        ("eager_mode", "python -m sglang.launch_server --model qwen3-8b --disable-cuda-graph", {"gpu_type": "H100"}),
        ("batch_exceeds_graphs", "sglang serve --model qwen2.5-1.5b", {"gpu_type": "4090", "engine_version": "0.5.9"}),
        ("batch_exceeds_graphs", "sglang serve --model x --cuda-graph-max-bs 48 --max-running-requests 4096", {}),
        ("batch_exceeds_graphs", "sglang serve --model x --cuda-graph-max-bs-decode 256", {"concurrency": 400}),
        ("interconnect", "vllm serve qwen3-8b --tensor-parallel-size=4 --max-num-seqs 1024", {}),
        ("batch_cap", "vllm serve qwen3-8b --max-num-seqs 1", {}),
        ("too_little_load", "vllm serve qwen3-8b", {"concurrency": 1}),
        (
            "prefill_budget_costs_cache",
            "vllm serve qwen3-8b --max-model-len 8192 --max-num-batched-tokens 8192",
            {"gpu_type": "4090"},
        ),
        ("kv_cache_full", "vllm serve qwen3-8b --max-model-len 8192", {"gpu_type": "4090", "concurrency": 128}),
        ("prefill_chunk_too_small", "vllm serve x --max-num-batched-tokens 8192", {"input_tokens": 114_000}),
        ("slow_backend", "lmdeploy serve api_server qwen3-8b --backend pytorch", {}),
        ("pipeline_parallel", "vllm serve qwen3-32b -pp 2", {}),
        ("debug_setting", "CUDA_LAUNCH_BLOCKING=1 vllm serve qwen3-8b", {}),
        ("bad_parallelism", "vllm serve qwen3-8b -tp 3", {}),
        ("bad_parallelism", "vllm serve qwen3-8b -tp 4", {"gpus": 2}),
        ("out_of_memory", "vllm serve qwen3-32b", {"gpu_type": "4090"}),
        ("kv_too_small", "vllm serve qwen3-8b --gpu-memory-utilization 0.7", {"gpu_type": "4090"}),
        ("unsupported_dtype", "vllm serve qwen2.5-1.5b --dtype bfloat16", {"gpu_type": "T4"}),
        ("context_too_long", "vllm serve qwen3-8b --max-model-len 128K", {}),
    ],
)
def test_causes_that_show_in_a_command(cause, command, more):
    assert cause in found(doctor(command=command, **more))


@pytest.mark.parametrize(
    ("cause", "command", "gpu_type"),
    [
        ("lora_overhead", "vllm serve qwen3-8b --enable-lora --lora-modules a=/a", "H100"),
        ("lora_overhead", "sglang serve --model qwen3-8b --lora-paths a=/a b=/b", "H100"),
        ("lora_overhead", "lmdeploy serve api_server qwen3-8b --adapters a=/a", "H100"),
        ("slow_kv_cache_format", "vllm serve qwen3-8b --kv-cache-dtype fp8_per_token_head", "H100"),
        ("slow_kv_cache_format", "sglang serve --model qwen3-8b --kv-cache-dtype fp8_e5m2", "H100"),
        ("slow_kv_cache_format", "vllm serve qwen3-8b --kv-cache-dtype fp8", "A100"),
        ("slow_attention_backend", "VLLM_ATTENTION_BACKEND=XFORMERS vllm serve qwen3-8b", "H100"),
        ("slow_attention_backend", "vllm serve qwen3-8b --attention-config.backend FLEX_ATTENTION", "H100"),
        ("slow_attention_backend", "sglang serve --model qwen3-8b --attention-backend torch_native", "H100"),
        ("slow_quantization_kernel", "vllm serve qwen3-8b --quantization bitsandbytes", "H100"),
        ("slow_quantization_kernel", "vllm serve /models/qwen3-8b-Q4_K_M.gguf", "H100"),
        ("weight_only_quantization", "vllm serve qwen3-8b --quantization fp8", "A100"),
        ("slow_dtype", "vllm serve qwen3-8b --dtype float32", "H100"),
        ("cpu_offload", "vllm serve qwen3-8b --cpu-offload-gb 4", "H100"),
        ("slow_backend", "vllm serve qwen3-8b --model-impl transformers", "H100"),
        ("no_overlap", "vllm serve qwen3-8b --no-async-scheduling", "H100"),
        ("no_overlap", "sglang serve --model qwen3-8b --disable-overlap-schedule", "H100"),
        ("deterministic_mode", "VLLM_BATCH_INVARIANT=1 vllm serve qwen3-8b", "H100"),
        ("not_compiled", """vllm serve qwen3-8b -cc '{"mode": 0}'""", "H100"),
        ("slow_collectives", "NCCL_P2P_DISABLE=1 vllm serve qwen3-32b -tp 2", "H100"),
        ("dp_attention_low_load", "sglang serve --model qwen3-8b --tp 4 --dp 4 --enable-dp-attention", "H100"),
        ("dp_attention_low_load", "sglang serve --model qwen3-8b --tp 4 --enable-dp-attention", "H100"),
        ("eager_mode", "vllm serve qwen3-8b --enforce-eager", "H100"),
    ],
)
def test_a_slow_path_is_named_and_the_speed_beside_it_is_never_called_normal(cause, command, gpu_type):
    asked = {"command": command, "gpu_type": gpu_type, "model": None if "qwen3-32b" in command else "qwen3-8b"}
    findings = found(doctor(**asked, observed_tok_per_s=0.9 * doctor(**asked).expected_tok_per_s))
    assert cause in findings and "normal_speed" not in findings


@pytest.mark.parametrize(
    ("command", "more"),
    [
        ("NCCL_P2P_DISABLE=1 DTYPE=float32 vllm serve qwen3-8b --cpu-offload-gb 0", {"gpu_type": "H100"}),
        ("vllm serve qwen3-8b --kv-cache-dtype fp8 --quantization fp8 --async-scheduling", {"gpu_type": "H100"}),
        ("vllm serve qwen2.5-1.5b --attention-backend TRITON_ATTN", {"gpu_type": "T4"}),
        ("vllm serve qwen2.5-1.5b --dtype float32", {"gpus": 0}),
        ("sglang serve --model qwen3-8b --tp 2 --dp 2 --enable-dp-attention", {"concurrency": 200}),
    ],
)
def test_a_flag_is_not_slow_where_it_costs_nothing(command, more):
    assert set(found(doctor(command=command, **more))) <= {"too_little_load"}


@pytest.mark.parametrize(
    "command",
    [
        "sglang serve --model qwen3-8b --tp 2 --dp 2 --enable-dp-attention",
        "sglang serve --model qwen3-8b --max-running-requests 256 --cuda-graph-max-bs 128 --disable-radix-cache",
        "vllm serve qwen3-8b --no-enable-prefix-caching -cc.cudagraph_mode=PIECEWISE",
    ],
)
def test_a_choice_that_suits_some_loads_is_only_a_note(command):
    diagnosis = doctor(command=command, gpu_type="H100")
    assert diagnosis.findings and not alarms(diagnosis)


def test_a_variable_may_be_given_as_a_knob():
    assert alarms(doctor(model="qwen3-8b", gpu_type="H100", pins=["env:CUDA_LAUNCH_BLOCKING=1"])) == ["debug_setting"]


STATS = "INFO 01-02 03:04:05 [loggers.py:1] Running: {} reqs, Waiting: {} reqs, GPU KV cache usage: {}%, "
STATS += "Prefix cache hit rate: {}%\n"


@pytest.mark.parametrize(
    ("cause", "text"),
    [
        (
            "slow_quantization_kernel",
            "INFO awq_marlin.py:1] you specified quantization=awq explicitly, so forcing awq.",
        ),
        ("eager_mode", "INFO [utils.py:1] non-default args: {'model': 'org/x', 'enforce_eager': True}"),
        ("batch_exceeds_graphs", "[TP0] Decode batch. #running-req: 50, token usage: 0.10, cuda graph: False"),
        ("too_little_load", STATS.format(1, 0, 2.0, 0.0) * 3),
        ("kv_cache_full", STATS.format(20, 31, 99.1, 0.0)),
        ("kv_cache_full", "[TP0] KV cache pool is full. Retract requests. #retracted_reqs: 3"),
        ("kv_cache_full", "[TP0] Decode out of memory happened. #retracted_reqs: 3"),
        ("batch_cap", STATS.format(8, 50, 9.0, 0.0) * 3),
        ("prefix_cache_inflates", STATS.format(30, 0, 9.0, 93.5)),
        ("lora_overhead", "INFO [utils.py:1] non-default args: {'model': 'org/x', 'enable_lora': True}"),
        ("slow_quantization_kernel", "WARNING [config.py:1] gguf quantization is not fully optimized yet."),
        ("slow_attention_backend", "INFO [cuda.py:1] Using TRITON_ATTN attention backend out of potential backends"),
        ("eager_mode", "[2025-01-02 03:04:05] Cuda graph is disabled because deepep_mode=`normal`"),
        ("slow_path", "WARNING [marlin.py:1] Marlin requires thread-tile padding; performance may be degraded."),
        ("speculation_rejected", "[TP0] Decode batch. #running-req: 5, token usage: 0.10, accept len: 1.02,"),
        ("nccl_over_sockets", "a:1:1 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[0] [send] via NET/Socket/0"),
        ("slow_backend", "lmdeploy - INFO - input backend=pytorch, backend_config=PytorchEngineConfig(tp=1)"),
        ("backend_fallback", "lmdeploy - WARNING - Fallback to pytorch engine because turbomind is not built."),
    ],
)
def test_causes_that_show_in_a_log(cause, text, logged):
    assert list(found(doctor(log=logged(text)))) == [cause]


def test_a_slow_first_call_is_to_be_timed_again():
    diagnosis = doctor(model="qwen3-8b", gpu_type="3090", pins=["max-model-len=4096"], observed_tok_per_s=10)
    assert "warm-up" in found(diagnosis)["far_below_ceiling"].remedy


@pytest.mark.parametrize(
    ("command", "gpu_type", "speed"),
    [
        ("vllm serve qwen3-8b", "H100", 150),
        ("vllm serve qwen2.5-1.5b", "H100", 300),
        ("vllm serve qwen3-8b --max-model-len 8192 --gpu-memory-utilization 0.9", "4090", 55),
        ("vllm serve qwen3-32b -tp 2 --max-num-seqs 1024", "H100", 65),
        ("vllm serve qwen3-32b -tp 4 --max-model-len 8192", "4090", 40),
        ("lmdeploy serve api_server qwen2.5-7b", "A100", 95),
        ("sglang serve --model-path qwen3-8b --cuda-graph-max-bs-decode 128", "H100", 150),
        ("vllm serve org/not-to-be-had", None, 3),
    ],
)
def test_a_sound_command_gives_no_alarm(command, gpu_type, speed):
    diagnosis = doctor(command=command, gpu_type=gpu_type, observed_tok_per_s=speed)
    assert (alarms(diagnosis), diagnosis.study) == ([], None)
    assert ("normal_speed" in found(diagnosis)) == bool(gpu_type)


def test_eager_mode_is_no_fault_on_the_cpu(logged):
    log = "INFO non-default args: {'enforce_eager': True}\nWARNING Enforce eager set\nINFO CPU KV cache size: 9 tokens"
    assert doctor(log=logged(log)).findings == []
    assert doctor(command="vllm serve qwen3-8b --enforce-eager", gpus=0).findings == []


def test_the_model_flags_and_version_come_out_of_a_log(logged):
    log = "INFO Initializing a V1 LLM engine (v0.9.2) with config: model='qwen3-32b', tensor_parallel_size=2, x=None"
    assert doctor(log=logged(log), gpu_type="H100").subject == "qwen3-32b with vllm 0.9.2 on 2 x H100"


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_log_may_be_saved_in_any_way(tmp_path, encoding, pack):
    (tmp_path / "log").write_bytes(pack("é\r\nCUDA out of memory\r\n".encode(encoding) + b"\xff\xfe\xfd"))
    assert doctor(log=tmp_path / "log").findings[0].evidence == "CUDA out of memory"


def test_tokens_never_appear(logged):
    token = "hf_" + "a" * 30
    diagnosis = doctor(
        command=f"HF_TOKEN={token} vllm serve qwen3-8b --enforce-eager --api-key open-sesame",
        log=logged(f"Fallback to pytorch engine with {token} and api_key=open-sesame"),
    )
    shown = describe(diagnosis) + msgspec.json.encode(diagnosis).decode()
    assert "backend_fallback" in shown and "autotune run" in shown
    assert token not in shown and "open-sesame" not in shown


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"observed_tok_per_s": 0}, "observed-tok-per-s"),
        ({"speed_ups": [float("nan")]}, "speed-up"),
        ({"gpu_use": 101}, "percentage"),
        ({"gpus": -1}, "gpus"),
        ({"gpu_type": "H101"}, "Did you mean"),
        ({"command": ""}, "starts no engine"),
        ({"command": "vllm serve x", "engine": "sglang"}, "starts vllm"),
        ({"command": "vllm serve x --max-num-seqs many"}, "positive number"),
    ],
)
def test_bad_input_is_named(arguments, words):
    with pytest.raises(InputError, match=words):
        doctor(**arguments)


def test_an_empty_or_missing_log_is_bad_input(logged, tmp_path):
    for path in (logged("\n"), tmp_path / "none"):
        with pytest.raises(InputError, match=path.name):
            doctor(log=path)


def test_a_model_that_cannot_be_had_is_an_error_only_on_its_own():
    assert found(doctor(command="vllm serve org/x"))["model_unknown"].severity == "note"
    with pytest.raises(AutotuneError, match="not here"):
        doctor(model="org/x")


def test_flags_are_checked_against_the_installed_engine(monkeypatch):
    installed = Found(Installed("vllm", "0.32.0"), {"max-num-seqs": Flag(False)}, "13.0")
    monkeypatch.setattr(job, "find", lambda *_: installed)
    (finding,) = doctor(command="vllm serve qwen3-8b --max-num-seq 4").findings
    assert (finding.cause, finding.remedy) == ("bad_flag", "Did you mean max-num-seqs?")


def test_with_no_argument_it_examines_the_machine(monkeypatch, tmp_path):
    assert describe(doctor()).startswith("This machine: no GPU, 2 cores, 64 GiB of RAM\nNo fault was found")

    timed = []
    machine = replace(BARE, gpus=[GPUS[0], replace(GPUS[1], busy=True)], driver="535.1", cuda=(12, 2), wsl=True)
    monkeypatch.setattr(job, "survey", lambda _: machine)
    monkeypatch.setattr(job, "find", lambda *_: Found(Installed("vllm", "0.32.0"), {}, "13.0"))
    monkeypatch.setattr(job, "find_executable", lambda *_: tmp_path)
    monkeypatch.setattr(job, "python_of", lambda _: tmp_path)
    monkeypatch.setattr(job, "read_gpus", lambda _: [Reading(0, 0, 0, 70, 0.2, ["heat"], [])])
    monkeypatch.setattr(job, "measure_device", lambda _, gpu: timed.append(gpu.index) or DeviceSpeed(900, 600))
    assert list(found(doctor())) == ["driver_mismatch", "throttled", "slow_device", "gpu_busy", "wsl"]
    assert "slow_device" not in found(doctor(probe_device=False))
    assert timed == [0]


def test_a_broken_driver_is_a_finding(monkeypatch):
    def broken(_):
        raise AutotuneError("NVML fails: Driver/library version mismatch. Reboot.")

    monkeypatch.setattr(job, "survey", broken)
    assert alarms(doctor()) == ["driver_mismatch"]


class Crowded(BaseHTTPRequestHandler):
    """A server with a full KV cache, which streams at most 100 tokens a second."""

    def do_GET(self):
        models = json.dumps({"data": [{"id": "qwen2.5-1.5b", "owned_by": "sglang"}]})
        metrics = "sglang:num_running_reqs 3\nsglang:num_queue_reqs 40\nsglang:token_usage 0.99\n"
        self.begin("text/plain")
        self.wfile.write((metrics if self.path == "/metrics" else models).encode())

    def do_POST(self):
        count = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["max_tokens"]
        self.begin("text/event-stream")
        for sent in range(1, count + 1):
            time.sleep(0.01)
            choice = {"text": "a", "finish_reason": "length" if sent == count else None}
            chunk = {"choices": [choice], "usage": {"prompt_tokens": 32, "completion_tokens": sent}}
            self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())
        self.wfile.write(b"data: [DONE]\n\n")

    def begin(self, content_type):
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.end_headers()


def test_a_running_server_is_read_and_timed():
    with HTTPServer(("127.0.0.1", 0), Crowded) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        diagnosis = doctor(url=f"http://127.0.0.1:{server.server_port}/v1", gpu_type="H100")
        server.shutdown()
    assert diagnosis.subject == "qwen2.5-1.5b with sglang on 1 x H100"
    assert 1 < diagnosis.observed_tok_per_s < 200
    assert set(alarms(diagnosis)) == {"kv_cache_full", "far_below_ceiling"}


def test_a_server_that_does_not_answer_is_a_finding():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert alarms(doctor(url=f"http://127.0.0.1:{deaf.getsockname()[1]}")) == ["no_answer"]


def test_a_crash_is_not_buried_in_advice_on_speed(logged):
    log = logged("INFO non-default args: {'enforce_eager': True}\nCUDA out of memory")
    assert list(found(doctor(log=log))) == ["out_of_memory"]


@pytest.mark.parametrize(("version", "alarmed"), [("0.33.0", True), ("0.35.0", False)])
def test_a_full_fraction_is_no_alarm_where_the_engine_keeps_its_own_margin(version, alarmed):
    command = "vllm serve qwen3-8b --gpu-memory-utilization 0.99"
    assert ("no_headroom" in found(doctor(command=command, gpu_type="H100", engine_version=version))) == alarmed


def test_the_example_in_the_manual_is_what_it_prints():
    ((command, shown),) = re.findall(r"(?s)```console\n\$ (.*?[^\\])\n(.*?)```", (ROOT / "docs/doctor.md").read_text())
    assert CliRunner().invoke(app, shlex.split(command.replace("\\\n", ""))[1:]).stdout == shown
