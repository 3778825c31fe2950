"""A deployment that `run --demand` sized, on real vLLM on the CPU."""

import json

import pytest

from tests.real.engines import MODEL, SMALL_VLLM, real_lab
from tests.real.test_vllm import exported

TRAFFIC = ["--input-tokens", 32, "--output-tokens", 8]


def sized_and_measured(lab, *study, requests=150):
    """The second run only sizes the first one's result again, for all that it allows one replica."""
    run = ["run", *study, *TRAFFIC, "--name", "sized", "--trials", 1]
    large = lab.json(*run, "--demand", 1000)["winner"]["fleet"]
    demand = round(0.999 * large["max_load_per_replica"], 4)
    result = lab.json(*run, "--demand", demand)
    assert json.loads(lab.autotune("export", "sized", "--format", "json").stdout)["replicas"] == 1 < large["replicas"]
    with exported(lab, "sized") as url:
        lab.json("bench", "--url", url, *TRAFFIC, "--requests", 3)  # An engine's first requests are slow.
        arrivals = ["--arrivals", "poisson", "--rate", demand, "--requests", requests, "--seed", 1]
        bench = lab.start("bench", "--url", url, *TRAFFIC, *arrivals, "--slo", result["limits"], "--json")
        measured = json.loads(bench.communicate()[0])
    probes = [(each["load"], each["requests_ok"], each["judged_ms"]) for each in result["trials"][0]["probes"]]
    print(*probes, f"limits {result['limits']}; at {demand} requests/s: {measured['judged_ms']}", sep="\n")
    return measured


@pytest.mark.verify
def test_a_sized_deployment_holds_its_limits_under_poisson_arrivals_at_its_demand(tmp_path):
    pins = [f"--set={name}={value}" for name, value in (SMALL_VLLM | {"dtype": "float32"}).items()]
    study = ["--model", MODEL, "--lossless", "--budget", "4m30s", "--probe-time", "20s", *pins]
    measured = sized_and_measured(real_lab(tmp_path), *study)
    assert (measured["requests_ok"], measured["meets_limits"]) == (150, True)


@pytest.mark.slow
def test_the_same_on_the_stand_in(lab):
    lab.engine("vllm", tpot_ms=10, per_user_ms=4)
    study = lab.study(slo="tpot_p95=50ms,ttft_p95=500ms", probe_time="2s")
    measured = sized_and_measured(lab, study, requests=100)
    assert (measured["requests_ok"], measured["meets_limits"]) == (100, True)
