"""Whole studies through the command line, on Ray, with the stand-in engine."""

import itertools
import json
import os
import subprocess

import optuna
import pytest

from autotune.measure.client.endpoint import call
from autotune.measure.runtime.server import free_port
from tests.standin.lab import SMALL, until

pytestmark = pytest.mark.slow


def flavour(name, **changes):
    return {"when": {"flavour": name}, **changes}


def test_a_faster_configuration_is_found_confirmed_exported_and_kept(lab):
    lab.engine("vllm", rules=[flavour("fast", speed=3)], log="key hf_abcdefghijklmnopqrstuvwxyz and s3cret-value")
    lab.environment |= {"HF_TOKEN": "s3cret-value", "MINE": "kept"}
    lab.environment.pop("OMP_NUM_THREADS", None)
    study = lab.study(["plain", "fast"], slo=None)
    done = lab.autotune("run", study, "--json")
    result = json.loads(done.stdout)

    assert result["verdict"] == "better"
    assert result["winner"]["knobs"]["flavour"] == "fast"
    assert 1 < result["gain"]["low"] < result["gain"]["ratio"] < result["gain"]["high"]
    assert result["winner"]["output_tok_per_s"] > 1.5 * result["baseline"]["output_tok_per_s"]
    assert result["trials"][0]["role"] == "default"
    assert result["limits"].startswith("ttft_p95=1000ms,tpot_p95=")
    assert result["limits"] in done.stderr
    assert len({json.dumps(trial["knobs"]) for trial in result["trials"]}) == len(result["trials"])
    assert {launch["knobs"]["flavour"] for launch in result["confirmations"]} == {"fast", None}

    environment = lab.events()[0]["environment"]
    assert (environment["MINE"], environment["HOME"]) == ("kept", lab.environment["HOME"])
    assert lab.events()[0]["nice"] == os.nice(0)
    assert environment["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"
    assert not [name for name in environment if name.startswith(("RAY_", "OMP_"))]

    folder = lab.path / "runs/study"
    stored = b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file() and file.suffix != ".html")
    assert b"INFO starting vllm" in stored
    assert b"s3cret" not in stored
    assert b"hf_abc" not in stored
    assert (folder / "report.html").exists()
    stored_study = optuna.load_study(study_name="study", storage=f"sqlite:///{folder}/optuna.db")
    assert stored_study.best_trial.number == result["winner"]["trial"]
    assert stored_study.best_params["vllm/flavour"] == "fast"

    launches = len(lab.events())
    assert lab.json("run", study) == lab.json("show", "study") == result
    assert len(lab.events()) == launches
    assert "better" in lab.autotune("list").stdout
    assert "tpot_p95=9ms" in lab.autotune("run", study, "--slo", "tpot_p95=9ms", code=2).stderr
    lab.gpus([{"name": "NVIDIA H200"}])
    assert "H100 80GB HBM3 -> NVIDIA H200" in lab.autotune("run", study, code=2).stderr

    script = lab.autotune("export", "study", "--port", port := free_port()).stdout
    assert "HF_HUB_OFFLINE" not in script
    with subprocess.Popen(["bash", "-c", script], env=lab.environment, stdout=subprocess.DEVNULL):
        until(lambda: call(f"http://127.0.0.1:{port}/health")[0] == 200)
        started = lab.events()[-1]
        subprocess.run(["kill", str(started["pid"]), str(started["child"])], check=True)
    assert started["flags"]["flavour"] == "fast"


def test_mixed_sizes_run_at_once_on_disjoint_gpus(lab):
    lab.gpus([{"pair": index // 2} for index in range(8)])
    lab.engine("vllm", start_s=1, tpot_ms=12, per_user_ms=2)
    space = {"tensor-parallel-size": [1, 2, 4], "flavour": ["a", "b"]}
    study = lab.study(free=["tensor-parallel-size"], space=space, slo="tpot_p95=40ms", sampler="grid")
    result = lab.json("run", study, "--gpus", 8, "--set", "pipeline-parallel-size=1")

    stops = {event["pid"]: event["at"] for event in lab.events("stop")}
    launches = [
        (e["at"], stops[e["pid"]], e["environment"]["CUDA_VISIBLE_DEVICES"].split(","), e) for e in lab.events()
    ]
    together = [(a, b) for a, b in itertools.combinations(launches, 2) if a[0] < b[1] and b[0] < a[1]]
    assert any(len(a[2]) != len(b[2]) for a, b in together)
    assert all(not set(a[2]) & set(b[2]) and a[3]["flags"]["port"] != b[3]["flags"]["port"] for a, b in together)
    for _, _, gpus, event in launches:
        assert len(gpus) == int(event["flags"].get("tensor-parallel-size", 1))
        assert len(gpus) != 2 or int(gpus[0]) // 2 == int(gpus[1]) // 2
    assert sum(trial["knobs"]["flavour"] is not None for trial in result["trials"]) == 6
    assert all(trial["replicas"] * trial["gpus_per_replica"] == 8 for trial in result["trials"])
    assert all(len(each["devices"]) == (4 if each["side_by_side"] else 8) for each in result["confirmations"])


def test_each_fault_costs_one_trial_and_none_of_them_wins(lab):
    causes = {
        "out_of_memory": "out_of_memory",
        "segfault": "crash",
        "hang_on_start": "hang",
        "die": "kernel_crash",
        "hang": "hang",
        "short_output": "short_output",
        "stream_error": "request_error",
        "short_context": "context_truncated",
        "some_errors": "request_error",
        "port_in_use_once": None,
    }
    lab.gpus(2)
    lab.engine(
        "vllm", rules=[flavour(fault, fault=fault, speed=3 if cause else 0.5) for fault, cause in causes.items()]
    )
    result = lab.json("run", lab.study(causes, sampler="grid", stall_timeout="3s", slo="tpot_p95=100ms"))

    found = {trial["knobs"]["flavour"]: trial["failure"] and trial["failure"]["cause"] for trial in result["trials"]}
    assert found == causes | {None: None}
    assert result["verdict"] == "no_clear_gain"
    assert result["winner"] == result["baseline"]
    stored_study = optuna.load_study(study_name="study", storage=f"sqlite:///{lab.path}/runs/study/optuna.db")
    assert sum(max(trial.constraints.values()) > 0 for trial in stored_study.trials) == len(causes) - 1


def test_a_lossy_winner_must_pass_the_quality_gate(lab):
    rules = [
        {"when": {"quantization": "fp8_per_tensor"}, "speed": 4, "fault": "damaged"},
        {"when": {"kv-cache-dtype": "fp8"}, "speed": 3},
    ]
    lab.engine("vllm", rules=rules)
    free = ["quantization", "kv-cache-dtype"]
    result = lab.json("run", lab.study(free=free, sampler="grid"))

    assert {t["failure"]["cause"] for t in result["trials"] if t["knobs"]["quantization"]} == {"quality"}
    assert (result["winner"]["knobs"]["kv-cache-dtype"], result["winner"]["lossy"]) == ("fp8", True)
    assert result["best_lossless"]["trial"] == result["baseline"]["trial"]
    lossless = lab.json("run", lab.study(free=free, name="lossless"), "--lossless")
    assert not any(trial["lossy"] for trial in lossless["trials"])


def test_engines_compete_in_their_own_dialects(lab):
    lab.engine("vllm")
    lab.engine("lmdeploy", fault="unsupported_model")
    lab.engine("sglang", speed=3)
    arguments = ["--model", lab.model, "--engine", "lmdeploy,vllm,sglang", "--slo", "tpot_p95=15ms", "--budget", "5m"]
    result = lab.json("run", *arguments, *SMALL, "--arrivals", "closed", "--trials", 7, "--name", "study")

    assert "not supported" in result["dropped_engines"]["lmdeploy"]
    assert (result["verdict"], result["baseline"]["engine"]) == ("better", "vllm")
    assert result["winner"]["command"][:4] == ["sglang", "serve", "--model-path", str(lab.model)]
    assert "--enable-metrics" not in result["winner"]["command"]
    assert result["best_by_engine"].keys() == {"vllm", "sglang"}
    engines = [trial["engine"] for trial in result["trials"]]
    assert engines.count("sglang") > engines.count("vllm")
    assert all(trial["quality"]["passed"] for trial in result["trials"] if trial["engine"] == "sglang")
    assert "sglang serve" in lab.autotune("export", "study").stdout


def test_a_backend_fallback_is_labelled_as_what_ran(lab):
    lab.engine("lmdeploy", fault="fallback")
    lab.gpus([{"throttle": 0x20}])
    arguments = ["--model", lab.model, "--engine", "lmdeploy", "--slo", "tpot_p95=15ms", "--trials", 2]
    result = lab.json("run", *arguments, *SMALL, "--arrivals", "closed")
    assert [trial["knobs"]["backend"] for trial in result["trials"]] == ["pytorch", "pytorch"]
    assert "--log-level" not in result["winner"]["command"]
    assert any("throttled (heat)" in note for note in result["notes"])


@pytest.mark.parametrize(
    "settings",
    [
        {"objective": "latency", "concurrency": 4, "slo": None},
        {"objective": "energy", "gpu_price": 2, "sampler": "tpe"},
        {"objective": "throughput", "slo": None, "sampler": "random"},
        {"arrivals": "poisson", "slo": "e2e_p90=250ms"},
    ],
    ids=lambda settings: next(iter(settings.values())),
)
def test_other_objectives_and_arrivals(lab, settings):
    lab.engine("vllm", per_user_ms=1, rules=[flavour("fast", speed=3)])
    result = lab.json("run", lab.study(["fast"], **settings))
    winner = result["winner"]
    assert (result["verdict"], winner["knobs"]["flavour"]) == ("better", "fast")
    relaunches = [launch for launch in result["confirmations"] if launch["knobs"] == winner["knobs"]]
    loads = {probe["load"] for launch in relaunches for probe in launch["probes"]}
    assert loads == {4} if "concurrency" in settings else loads and winner["load_per_replica"] > 0
    # Only the energy objective holds a window open until it has a power reading.
    if settings.get("objective") == "energy" or winner["tokens_per_joule"] is not None:
        assert winner["tokens_per_joule"] == pytest.approx(winner["probe"]["output_tok_per_s"] / 500)
    if "gpu_price" in settings:
        assert winner["cost_per_million_tokens"] == pytest.approx(2e6 / 3600 / winner["output_tok_per_s"])


def test_limits_that_nothing_meets_exit_3(lab):
    result = lab.json("run", lab.study(["a"], slo="tpot_p95=1ms"), code=3)
    assert (result["verdict"], result["winner"]) == ("none_feasible", None)
    assert min(probe["load"] for probe in result["trials"][0]["probes"]) == 1


def test_a_fault_that_no_configuration_mends_stops_at_once_and_resumes_when_mended(lab):
    lab.engine("vllm", fault="unsupported_model")
    study = lab.study(["a", "b"], trials=1)
    assert "not supported" in lab.autotune("run", study, code=1).stderr
    assert len(lab.events()) == 1
    lab.engine("vllm")
    assert [trial["state"] for trial in lab.json("run", study)["trials"]] == ["complete"]


def test_the_budget_is_kept_and_a_small_one_is_named(lab):
    lab.engine("vllm", start_s=4, rules=[flavour("slow", start_s=600)])
    result = lab.json("run", lab.study(["slow"], budget="25s", stall_timeout="2s"), code=1)
    assert result["trials"][0]["state"] == "complete", "a start that makes progress outlasts the stall timeout"
    assert (result["verdict"], result["stopped"], result["candidates"]) == ("unfinished", "budget", 0)
    assert result["needed_budget_s"] > 25


def test_the_budget_holds_on_many_gpus_and_ray_keeps_quiet(lab):
    lab.gpus(16)
    lab.engine("vllm", start_s=600, rules=[{"when": {"flavour": None}, "start_s": 0}])
    study = lab.study([f"f{number}" for number in range(20)], budget="20s", sampler="grid")
    done = lab.autotune("run", study, "--json", code=1)  # A start takes 600 s, which is longer than this waits.
    assert json.loads(done.stdout)["stopped"] == "budget"
    assert "raylet" not in done.stderr
