"""`plan`, as it recommends a launch or a fleet."""

import json
import shlex
import subprocess

import pytest
from typer.main import get_command

from autotune.cli.main import app
from autotune.errors import InputError
from autotune.jobs.plan import plan
from autotune.spec.files import validate
from autotune.spec.study import StudySpec
from tests.cli.test_main import invoke
from tests.jobs.test_plan_checkpoints import LLAMA_70B
from tests.standin.lab import write_model

SLO = "ttft_p95=1s,tpot_p95=40ms"


def planned(folder, config=None, **settings):
    return plan(validate(StudySpec, {"model": str(write_model(folder, **config or {})), "slo": SLO} | settings))


def test_cards_are_ranked_by_cost_and_the_first_has_a_command_that_run_takes(tmp_path):
    arguments = ["plan", "--model", write_model(tmp_path), "--demand", 200, "--slo", SLO, "--lossless"]
    arguments += ["--gpu-type", "H200, l40s,V100,H100", "--gpu-price", "h100=2.5,H200=9,L40S=$1,B200=5"]
    made = json.loads(invoke(*arguments, "--json").stdout)
    fleet, prices = made["fleet"], {"H100": 2.5, "H200": 9, "L40S": 1}
    assert [each["price_per_hour"] for each in fleet] == sorted(prices[each["gpu"]] * each["gpus"] for each in fleet)
    assert ([each["gpu"] for each in fleet], list(made["cannot_serve"])) == (["H100", "L40S", "H200"], ["V100-32GB"])
    for each in fleet:
        assert each["gpus"] == each["replicas"] * each["knobs"]["tensor-parallel-size"]
        assert each["max_requests_per_s"] * (1 - 1 / each["replicas"]) < 200 <= each["max_requests_per_s"]
        assert each["latencies_ms"]["tpot_p95"] <= 40

    _, _, *words = shlex.split(made["recommendation"]["run"])
    given = get_command(app).commands["run"].make_context("run", words).params
    assert [given[name] for name in ("gpu_type", "gpu_price", "demand", "lossless")] == ["H100", "2.5", 200, True]
    assert given["gpus"] == made["gpus"] == min(fleet[0]["gpus"], 8)
    said = invoke(*arguments).stdout
    assert said.startswith(f"Recommended: {fleet[0]['gpus']} x H100")
    assert made["recommendation"]["run"] in said
    assert made["fleet_accuracy"] in said and "was tuned on those cases" in said


def test_a_fleet_is_quantized_only_where_nothing_else_serves(tmp_path):
    settings = {"gpu_type": ["H100", "A10"], "demand": 50, "slo": "tpot_p50=1s", "gpus": 8, "context": 32768}
    config = LLAMA_70B | {"num_hidden_layers": 110, "max_position_embeddings": 32768}
    roomy, tight = planned(tmp_path, config, **settings).fleet
    assert (roomy.gpu, roomy.lossy, tight.lossy, tight.price_per_hour) == ("H100", False, True, None)
    assert roomy.gpus_if_quantized < roomy.gpus
    assert "weights take" in planned(tmp_path, config, **settings, lossless=True).cannot_serve["A10"]


def test_a_demand_that_no_card_can_serve_has_no_recommendation(tmp_path):
    arguments = ["plan", "--model", write_model(tmp_path), "--demand", 1, "--gpu-type", "L4", "--slo", "tpot_p50=1ms"]
    said = invoke(*arguments).stdout
    assert said.startswith("No card is expected to serve")
    assert "L4 cannot serve it: a lone request would miss tpot_p50=1ms" in said


def test_cards_share_the_limits_that_are_derived(tmp_path):
    made = planned(tmp_path, gpu_type="L40S,H100", demand=50, slo=None)
    assert made.limits == planned(tmp_path, gpu_type="L40S", slo=None).limits
    assert f"--slo {made.limits} --gpu-type H100" in made.recommendation.run


def test_it_warns_where_a_lone_request_only_just_meets_the_limits(tmp_path):
    made = planned(tmp_path, gpu_type="H100,H200", gpus=1, demand=50, slo="tpot_p50=7.5ms")
    assert {each.gpu: each.marginal for each in made.fleet} == {"H200": False, "H100": True}
    assert any(note.startswith("On H100 even a lone request") for note in made.notes)


def test_the_plan_is_near_a_real_run(tmp_path):
    """On two H200s, vLLM gave 32 users of Llama 3.1 70B in fp8 1,554 tokens/s at 20.35 ms (aiconfigurator 0.12.0)."""
    config = LLAMA_70B | {"quantization_config": {"quant_method": "fp8"}}
    settings = {"input_tokens": 1024, "output_tokens": 1024, "slo": "tpot_p50=20.35ms", "demand": 20 * 1554 / 1024}
    (fleet,) = planned(tmp_path, config, gpu_type="H200", set=["tensor-parallel-size=2"], **settings).fleet
    assert 0.8 <= fleet.replicas / 20 <= 1.3


def test_without_a_demand_it_opens_with_the_best_row_and_what_fails_comes_last(tmp_path):
    made = planned(tmp_path, LLAMA_70B, gpu_type="H100", gpus=8)
    expected = [each.expected_tok_per_s or 0 for each in made.candidates]
    assert expected == sorted(expected, reverse=True)
    assert (made.default.fits, made.candidates[-1].fits, made.fleet) == (False, False, None)
    assert sum(each.tried_first for each in made.candidates) == made.first_trials
    assert made.recommendation.choice.knobs == made.candidates[0].knobs
    assert f"--tensor-parallel-size {made.candidates[0].gpus_per_replica} " in made.recommendation.command


def test_a_model_without_a_roofline_gets_its_default_and_no_fleet(tmp_path):
    config = {"model_type": "bert", "architectures": ["BertModel"], "num_hidden_layers": 2}
    made = planned(tmp_path, config, gpu_type="L4,H100", demand=50, slo=None, workload="embed")
    assert (made.fleet, made.recommendation.choice.knobs) == ([], made.default.knobs)
    assert "Use `run --demand` on each card" in " ".join(made.notes)


def test_the_command_keeps_the_baselines_address_and_secrets_and_shows_none(lab):
    baseline = f"MY_LOGIN=hunter2 vllm serve {lab.model} --api-key swordfish --port 9123"
    said = invoke("plan", "--baseline", baseline, "--gpu-type", "H100").stdout
    assert """autotune run --baseline 'MY_LOGIN="${MY_LOGIN:?}" vllm serve""" in said
    assert "hunter2" not in said and "swordfish" not in said

    def pasted(**variables):
        script = 'vllm() { echo "$MY_LOGIN $*"; }\n' + next(line for line in said.splitlines() if "vllm serve" in line)
        return subprocess.run(["/bin/bash", "-c", script], env=variables, capture_output=True, text=True).stdout

    assert pasted(MY_LOGIN="me") == pasted(AUTOTUNE_SECRET_API_KEY="key") == ""
    started = pasted(MY_LOGIN="me", AUTOTUNE_SECRET_API_KEY="key")
    assert (
        started.startswith("me serve") and started.endswith("--port 9123 --api-key key\n") and "--host" not in started
    )


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"gpu_type": "H100,H200", "demand": None}, "Add --demand"),
        ({"gpu_type": "H100,H2000"}, "Unknown GPU type 'H2000'"),
        ({"gpu_price": "H10=2"}, "'H10' is no card"),
        ({"gpu_price": "H100=2,5"}, "a price without its card"),
        ({"gpu_price": "H100=2,h100=3"}, "priced twice"),
        ({"gpu_price": "H100=nan"}, "not a positive price"),
        ({"gpu_price": -1}, "not a positive price"),
        ({"demand": 0}, "greater than 0"),
        ({"objective": "latency", "rate": 3}, "Drop --rate"),
        ({"set": ["max-num-seq=8"]}, "Did you mean max-num-seqs"),
        ({"space": {"kv-cache-dtpye": ["auto", "fp8"]}}, "Did you mean kv-cache-dtype"),
    ],
)
def test_bad_input(tmp_path, settings, said):
    with pytest.raises(InputError, match=said):
        planned(tmp_path, **{"gpu_type": "H100", "demand": 5, "engine_path": "nowhere"} | settings)


def test_an_installed_engine_is_asked_about_other_knobs_and_without_one_they_are_named(lab, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_HOME", str(lab.path))
    installed = {"gpu_type": "H100", "engine_path": str(lab.bin / "vllm")}
    assert not any("Not checked" in note for note in planned(lab.model, set=["flavour=a"], **installed).notes)
    with pytest.raises(InputError, match="vllm has no flag --turbo"):
        planned(lab.model, space={"turbo": [1, 2]}, **installed)
    notes = planned(lab.model, set=["turbo=1", "max-num-seqs=7"], gpu_type="H100", engine_path="nowhere").notes
    assert any(note.startswith("Not checked") and ": turbo. " in note for note in notes)


def test_speculation_on_random_tokens_is_refused_as_in_a_study(tmp_path):
    (tmp_path / "lengths.csv").write_text("input_tokens,output_tokens\n100,10\n")
    pins = ['speculative-config={"method":"ngram","num_speculative_tokens":3}']
    with pytest.raises(InputError, match="random tokens"):
        planned(tmp_path, gpu_type="H100", workload=str(tmp_path / "lengths.csv"), set=pins)


def test_a_fleet_serves_the_demand_with_its_spare_replicas_lost(tmp_path):
    arguments = ["plan", "--model", write_model(tmp_path), "--demand", 200, "--slo", SLO, "--gpu-type", "H100"]
    (tight,), (safe,) = (json.loads(invoke(*arguments, "--spare", n, "--json").stdout)["fleet"] for n in (0, 2))
    assert (safe["replicas"], safe["latencies_ms"]) == (tight["replicas"] + 2, tight["latencies_ms"])
    assert safe["likely_replicas"][0] < safe["replicas"] < safe["likely_replicas"][1]
    with pytest.raises(InputError, match="Add --demand"):
        invoke("plan", "--model", tmp_path, "--gpu-type", "H100", "--spare", 1)


def test_burstier_arrivals_take_more_gpus(tmp_path):
    settings = {"gpu_type": "H100", "gpus": 1, "demand": 2000, "lossless": True}
    fleets = [planned(tmp_path, arrivals=kind, **settings).fleet[0] for kind in ("closed", "poisson", "bursty")]
    assert fleets[0].gpus < fleets[1].gpus < fleets[2].gpus


def test_the_fleet_and_the_candidates_under_it_agree(tmp_path):
    made = planned(tmp_path, LLAMA_70B, gpu_type="H100", demand=50)
    (fleet,), choice = made.fleet, made.recommendation.choice
    served = [each for each in made.candidates if each.gpus_for_demand]
    assert choice.gpus_for_demand == fleet.gpus
    assert fleet.gpus_if_quantized <= min(each.gpus_for_demand for each in served if each.lossy)
    per_replica = choice.expected_tok_per_s / made.traffic.mean_output_tokens / choice.replicas
    assert per_replica == pytest.approx(fleet.max_requests_per_s / fleet.replicas)


def test_a_fleet_keeps_a_baselines_limits_only_where_they_cost_nothing(tmp_path):
    baseline = f"vllm serve {write_model(tmp_path)} --max-num-seqs 1"
    made = planned(tmp_path, gpu_type="H100", baseline=baseline, demand=5)
    assert made.fleet[0].gpus == 1 and made.fleet[0].knobs["max-num-seqs"] > 1
    assert any("--max-num-seqs 1 would take more GPUs" in note for note in made.notes)
    assert planned(tmp_path, gpu_type="H100", baseline=baseline, demand=0.001).fleet[0].knobs["max-num-seqs"] == 1
    assert planned(tmp_path, gpu_type="H100", demand=5, set=["max-num-seqs=1"]).fleet[0].gpus > 5
