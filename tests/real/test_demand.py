"""A deployment that `run --demand` sized, on real vLLM on the CPU."""

import json

import pytest

from tests.real.engines import MODEL, SMALL_VLLM, real_lab
from tests.real.test_vllm import exported

TRAFFIC = ["--input-tokens", 32, "--output-tokens", 8]
PINS = [f"--set={name}={value}" for name, value in (SMALL_VLLM | {"dtype": "float32"}).items()]
RUN = ["run", "--model", MODEL, *TRAFFIC, *PINS, "--lossless", "--name", "sized", "--trials", 1]
RUN += ["--budget", "4m30s", "--probe-time", "15s"]


@pytest.mark.verify
def test_a_sized_deployment_holds_its_limits_under_poisson_arrivals_at_its_demand(tmp_path):
    """The second run sizes the first one's result again, for the most that it lets one replica take."""
    lab = real_lab(tmp_path)
    large = lab.json(*RUN, "--demand", 1000)["winner"]["fleet"]
    demand = round(0.999 * large["max_load_per_replica"], 4)
    result = lab.json(*RUN, "--demand", demand)
    print(*[(each["load"], each["requests_ok"], each["judged_ms"]) for each in result["trials"][0]["probes"]], sep="\n")
    assert json.loads(lab.autotune("export", "sized", "--format", "json").stdout)["replicas"] == 1 < large["replicas"]

    with exported(lab, "sized") as url:
        lab.json("bench", "--url", url, *TRAFFIC, "--requests", 3)  # An engine's first requests are slow.
        arrivals = ["--arrivals", "poisson", "--rate", demand, "--requests", 100, "--seed", 1]
        bench = lab.start("bench", "--url", url, *TRAFFIC, *arrivals, "--slo", result["limits"], "--json")
        measured = json.loads(bench.communicate()[0])
    print(f"At {demand} requests/s, with the limits {result['limits']}: {measured['judged_ms']}")
    assert (measured["requests_ok"], measured["meets_limits"]) == (100, True)
