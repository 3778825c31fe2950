"""The commands that the released manual shows keep their exit codes and their JSON keys. Only add to this file.

A hub id here names a folder, and the engine is the stand-in. All that read a study share one.
"""

import json
import shlex
import shutil
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from autotune.cli.main import app
from autotune.measure.runtime.server import free_port
from tests.real.engines import running
from tests.standin.lab import ROOT, SMALL, Lab, write_model

pytestmark = pytest.mark.xdist_group("manual")

DEPLOYMENT = "command checkpoint image environment knobs replicas load_per_replica output_tok_per_s requests_per_s"
TRIAL = "number state knobs score probes failure"
STUDY = {
    "": "study verdict reason candidates stopped needed_budget_s seconds nodes images notes warnings "
    "best_lossless best_by_engine",
    "time_spent_s": "starts probes confirmation idle",
    "gain": "ratio low high",
    "winner": DEPLOYMENT,
    "baseline": DEPLOYMENT,
    "winner.fleet": "replicas gpus max_load_per_replica price_per_hour",
    "baseline.fleet": "replicas gpus max_load_per_replica price_per_hour",
    "trials.0": f"{TRIAL} live_on",
    "confirmations.0": f"{TRIAL} round side_by_side replica_scores mishaps",
}
CANDIDATE = "knobs fits reason lossy tried_first nodes weights_gib kv_cache_gib kv_cache_tokens max_decode_tok_per_s"
PLAN = {
    "": "space bundles",
    "recommendation": "choice command run",
    "default": f"{CANDIDATE} expected_tok_per_s",
    "candidates.0": f"{CANDIDATE} expected_tok_per_s",
    "traffic": "requests mean_input_tokens mean_output_tokens shared_share span_s images conversations think_s",
}
FLEET = {
    "": "cannot_serve",
    "fleet.0": "gpu gpus replicas knobs price_per_hour latencies_ms max_requests_per_s lossy gpus_if_quantized",
}
BENCH = {
    "": "requests_ok requests_failed output_tokens output_tok_per_s requests_per_s errors notes telemetry meets_limits",
    **dict.fromkeys(["ttft_ms", "tpot_ms", "e2e_ms"], "p50 p95 p99 mean"),
}
DOCTOR = {"findings.0": "cause evidence remedy severity basis"}

SCRIPT = "#!/bin/bash\n# One at a time, to be safe.\nvllm serve Qwen/Qwen3-8B --max-num-seqs 1 --max-model-len 2048\n"
MANIFEST = """\
apiVersion: apps/v1
kind: Deployment
metadata: {name: llm}
spec:
  template:
    spec:
      containers:
        - {name: vllm, image: "vllm/vllm-openai:v0.33.0", args: [Qwen/Qwen3-8B, --max-num-seqs, "8"]}
"""


def check_keys(answer, promised):
    for path, keys in promised.items():
        part = answer
        for step in filter(None, path.split(".")):
            part = part[int(step) if step.isdigit() else step]
        assert set(keys.split()) <= part.keys(), path


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The folder that the manual's reader works in."""
    with Lab(tmp_path_factory.mktemp("manual")) as lab:
        for model in "Qwen/Qwen3-8B", "Qwen/Qwen3-32B":
            write_model(lab.path / model, max_position_embeddings=32768)
        shutil.copytree(ROOT / "studies", lab.path / "studies")
        (lab.path / "serve.sh").write_text(SCRIPT)
        (lab.path / "deployment.yaml").write_text(MANIFEST)
        (lab.path / "traffic.jsonl").write_text('{"input_tokens": 20, "output_tokens": 4}\n' * 20)
        (lab.path / "engine.log").write_text("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB\n")
        yield lab


@pytest.fixture(scope="module")
def study(home):
    """A whole study on Ray, of a script whose batch cap is too low."""
    settings = {"model": None, "baseline": "serve.sh", "slo": "ttft_p95=300ms,tpot_p95=100ms", "arrivals": "closed"}
    file = home.study(free=["max-num-seqs"], space={"max-num-seqs": [1, 16]}, trials=2, **settings)
    return home.json("run", file, "--demand", 50, "--gpu-price", 2.5)


@pytest.fixture
def autotune(home, monkeypatch):
    home.enter(monkeypatch)

    def run(line, code=0):
        done = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
        assert done.exit_code == code, done.output
        return json.loads(done.stdout) if "--json" in line else done.stdout

    return run


def test_a_study_is_run_shown_listed_and_compared(study, autotune):
    check_keys(study, STUDY)
    assert study["verdict"] == "better" and study["stopped"] in ("converged", "exhausted", "trials")
    assert {trial["state"] for trial in study["trials"]} <= {"complete", "dropped"}
    assert autotune("show study --json") == study
    assert "--max-num-seqs" in autotune("show runs/study")
    assert [each["verdict"] for each in autotune("list --json")["studies"]] == ["better"]
    assert autotune("compare study study --json")["verdict"] == "no_clear_change"
    assert "costs" in autotune("compare study study study --gpu-price H100=2.5,H200=3.5,L40S=1 --demand 50 --json")


def test_a_study_has_its_files_and_reports(study, autotune, home):
    names = "study.json", "trials/0000.json", "trials/0000.log", "confirmations", "optuna.db", "report.html"
    assert all((home.path / "runs/study" / name).exists() for name in names)
    assert "--max-num-seqs" in autotune("report study --format markdown --output -")
    assert autotune("report study --format csv").strip().endswith(".csv")


@pytest.mark.parametrize("format", ["shell", "json", "yaml", "docker", "compose", "k8s", "systemd", "sbatch"])
def test_a_study_is_exported(study, autotune, format):
    assert "max-num-seqs" in autotune(f"export study --format {format}")


def test_a_trial_is_exported_at_a_load_that_it_was_probed_at(study, autotune):
    load = study["trials"][0]["probes"][0]["load"]
    assert "--max-num-seqs 1" in autotune(f"export study --trial 0 --load {load}")


def test_the_patch_applies(study, autotune, home, tmp_path):
    shutil.copy(home.path / "serve.sh", tmp_path)
    subprocess.run(["git", "apply"], input=autotune("export study --format patch"), text=True, cwd=tmp_path, check=True)
    assert f"--max-num-seqs {study['winner']['knobs']['max-num-seqs']}" in (tmp_path / "serve.sh").read_text()


def test_the_python_api(study, home):
    program = """
import autotune, json
result = autotune.run(autotune.StudySpec.from_file("study.yaml", demand=50, gpu_price=2.5))
assert issubclass(autotune.InputError, autotune.AutotuneError) and autotune.StudySpec(model="m", budget="30m")
print(json.dumps([result.verdict, result.winner.command, autotune.load(result.study).to_dict()["gain"]]))
"""
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=home.path, env=home.environment)
    assert json.loads(printed.splitlines()[-1]) == ["better", study["winner"]["command"], study["gain"]]


@pytest.mark.parametrize(
    ("line", "keys"),
    [
        ("plan --model Qwen/Qwen3-32B --gpus 8 --gpu-type H100", PLAN),
        ("plan --baseline deployment.yaml --gpu-type H100", PLAN),
        ("plan --model Qwen/Qwen3-8B --gpu-type H100 --workload traffic.jsonl", PLAN),
        (
            "plan --model Qwen/Qwen3-32B --demand 50 --slo ttft_p95=1s,tpot_p95=40ms "
            "--gpu-type H100,H200,L40S --gpu-price H100=2.5,H200=3.5,L40S=1",
            PLAN | FLEET,
        ),
        ("doctor --log engine.log", DOCTOR),
        ("doctor --model Qwen/Qwen3-32B --gpu-type H100 --gpus 8 --observed-tok-per-s 5 --target-tok-per-s 50", DOCTOR),
        (
            "doctor --command 'vllm serve Qwen/Qwen3-32B -tp 4 --max-model-len 2048 --max-num-seqs 512' "
            "--gpu-type 4090 --gpus 4 --engine-version 0.6.6",
            DOCTOR,
        ),
        (
            "doctor --command 'vllm serve Qwen/Qwen3-8B --no-enable-prefix-caching' --gpu-type L40S --gpu-use 5 "
            "--speed-up 0.14 --speed-up 1.05 --input-tokens 2048 --output-tokens 200 --concurrency 5 --no-probe-device",
            DOCTOR,
        ),
        ("engine list", {"engines.0": "name version path"}),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_commands_that_launch_nothing(autotune, line, keys):
    check_keys(autotune(f"{line} --json"), keys)


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [
        "--model Qwen/Qwen3-32B --gpus 8 --slo ttft_p95=1s,tpot_p95=50ms",
        "--model Qwen/Qwen3-32B --gpus 8 --workload agent --think-time 5s",
        "--model Qwen/Qwen3-32B --checkpoint Qwen/Qwen3-8B",
        "--model Qwen/Qwen3-8B --workload traffic.jsonl",
        "--model Qwen/Qwen3-8B --image vllm/vllm-openai:v0.33.0",
        "--baseline deployment.yaml --image vllm/vllm-openai:v0.33.0 --image vllm/vllm-openai:v0.35.0 --gpus 8",
        "--model Qwen/Qwen3-8B --name llama --storage postgresql://tuner@127.0.0.1:9/autotune",
        "studies/production.yaml --budget 3h --image vllm/vllm-openai:v0.35.0",
    ],
)
def test_the_other_studies_are_accepted(autotune, home, line):
    """As far as a dry run goes. test_tune.py and its neighbours run such studies to their end."""
    home.gpus(8)
    try:
        assert autotune(f"run {line} --dry-run --json")["trials"]
    finally:
        home.gpus(1)


def test_bench(home, autotune):
    url = f"http://127.0.0.1:{(port := free_port())}"
    engine = [home.bin / "vllm", "serve", "Qwen/Qwen3-8B", "--port", str(port)]
    with running(engine, url, 60, cwd=home.path):
        line = f"bench --url {url} --concurrency 4 {shlex.join(SMALL)} --json"
        check_keys(autotune(f"{line} --slo tpot_p95=5s"), BENCH)
        assert autotune(f"{line} --slo tpot_p95=1ms", code=3)["meets_limits"] is False
    subprocess.run(["kill", str(home.events()[-1]["child"])], check=True)
    line = "bench --command 'vllm serve Qwen/Qwen3-8B' --rate 20 --workload traffic.jsonl --requests 5 --json"
    check_keys(autotune(line), BENCH)


def test_bad_input_exits_2(home):
    assert "ttft_p95" in home.autotune("run", "--model", "Qwen/Qwen3-8B", "--slo", "fast", code=2).stderr
