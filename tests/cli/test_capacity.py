"""`bench --capacity` on the stand-in, and `show --slo` on a simulated study."""

import json

import pytest

from autotune.errors import InputError
from autotune.store.folder import Folder
from tests import samples
from tests.cli.test_main import invoke
from tests.standin.world import Scripted, by_flavour, study, true_capacity


@pytest.fixture
def bench(lab, monkeypatch):
    """Eight requests at a time, of which each takes 10 + 9 x 10 ms: 80 a second at the most."""
    lab.enter(monkeypatch)
    lab.engine("vllm", ttft_ms=10, tpot_ms=10, per_user_ms=0)
    sizes = ["--input-tokens", 32, "--output-tokens", 10, "--probe-time", "1s"]
    return lambda *flags: invoke("bench", "--command", f"vllm serve {lab.model} --max-num-seqs 8", *sizes, *flags)


@pytest.mark.slow
def test_the_capacity_of_a_server_is_under_what_it_can_serve_at_all(bench):
    done = bench("--capacity", "--slo", "ttft_p95=500ms", "--json")
    found = json.loads(done.stdout)
    assert done.exit_code == 0 and 0 < found["promise"]["requests_per_s"] < 80
    assert max(probe["load"] for probe in found["probes"]) < 100, "the server is never flooded"


@pytest.mark.slow
def test_a_server_that_holds_no_load_exits_3(bench):
    done = bench("--capacity", "--slo", "tpot_p95=1ms")
    assert done.exit_code == 3 and "even at a low load" in done.stdout


@pytest.mark.parametrize(("flags", "said"), [([], "--slo"), (["--slo", "ttft_p95=1s", "--rate", 3], "Drop --rate")])
def test_a_capacity_needs_limits_and_no_load(bench, flags, said):
    with pytest.raises(InputError, match=said):
        bench("--capacity", *flags)


@pytest.mark.slow
def test_a_study_is_shown_under_other_limits_and_arrivals(tmp_path):
    result = study({"flavour": ["fast"]}, Scripted(by_flavour(fast=1.6)))
    for record in result.manifest, *result.trials, *result.confirmations:
        Folder(tmp_path).save(record)

    def best(*flags):
        return json.loads(invoke("show", tmp_path, *flags, "--json").stdout)["estimates"][0]

    tighter = best("--slo", "tpot_p95=12ms")
    assert tighter["trial"] == result.winner.trial
    assert tighter["requests_per_s"] == pytest.approx(true_capacity(1.6, 12), rel=0.2)
    assert best("--arrivals", "bursty")["requests_per_s"] < best("--arrivals", "poisson")["requests_per_s"]
    assert best("--slo", "tpot_p95=1ms")["requests_per_s"] is None
    assert "estimate" in invoke("show", tmp_path, "--slo", "tpot_p95=12ms").stdout.lower()


def test_a_study_without_a_model_of_its_engine_says_so(tmp_path):
    with pytest.raises(InputError, match="no model of its engine"):
        invoke("show", samples.study(tmp_path).study, "--slo", "tpot_p95=12ms")
