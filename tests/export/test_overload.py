"""The autoscaler, and the flag that sheds load."""

from dataclasses import replace

import msgspec
import pytest
import yaml

from autotune import StudySpec
from autotune.errors import InputError
from autotune.export import apply, export
from autotune.jobs.export import chosen
from tests import samples
from tests.export.test_apply import TODAY, saved, winner
from tests.export.test_export import made
from tests.spec.deployments import ALL


def promising(trial, **fields):
    trial.promise = msgspec.structs.replace(trial.promise, **fields)


def thresholds(text):
    return [float(each["metadata"]["threshold"]) for each in yaml.safe_load(text)["spec"]["triggers"]]


def test_the_autoscaler_acts_below_the_promise_and_sooner_for_a_slow_start(tmp_path):
    result, deployment = made(tmp_path, replicas=4)
    promise, rate = deployment.promise, deployment.requests_per_s / 4
    quick, slow = (thresholds(export(result, replace(deployment, startup_s=s), "keda")) for s in (60, 1635))
    # Kubernetes scales at a tenth above a threshold. In the slow start's half hour, the traffic doubles.
    assert 0.9 * rate < 1.1 * quick[0] < rate and 1.1 * slow[0] == pytest.approx(rate / 2, rel=0.01)
    assert 1.1 * quick[1] == pytest.approx(promise.in_flight, rel=0.01)
    with pytest.raises(InputError, match="no promised rate"):
        export(result, replace(deployment, promise=None), "keda")


def test_the_autoscaler_scales_the_users_workload_or_else_the_exported_one(tmp_path):
    result, deployment = made(tmp_path)
    exported = next(yaml.safe_load_all(export(result, deployment, "k8s")))["metadata"]["name"]
    assert yaml.safe_load(export(result, deployment, "keda"))["spec"]["scaleTargetRef"]["name"] == exported
    samples.amend(result, spec=StudySpec(baseline=ALL["k8s-script"]))
    spec = yaml.safe_load(export(result, deployment, "keda"))["spec"]
    assert spec["scaleTargetRef"] == {"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "chat"}
    assert all('{pod=~"chat-' in each["metadata"]["query"] for each in spec["triggers"])


@pytest.mark.parametrize(
    ("engine", "version", "flags", "wanted"),
    [
        ("vllm", "0.33.0", {}, "--max-num-queued-reqs 48"),
        ("sglang", "1.0.1", {}, "--max-queued-requests 8"),
        ("sglang", "1.0.1", {"dp-size": 2}, "--max-queued-requests 4"),
    ],
)
def test_the_queue_is_limited_only_when_asked(tmp_path, engine, version, flags, wanted):
    result, _ = made(tmp_path, engine=engine, version=version, flags=flags)
    promising(result.trials[0], in_flight=39.5, queue_limit=48)
    plain, shedding = (export(result, chosen(result, 0, None, asked), "shell") for asked in (False, True))
    assert wanted in shedding and "queued" not in plain


@pytest.mark.parametrize(("version", "limit", "message"), [("0.26.0", 48, "at most 48"), ("0.33.0", None, "no queue")])
def test_shedding_that_cannot_be_done_is_refused(tmp_path, version, limit, message):
    result, _ = made(tmp_path, version=version)
    promising(result.trials[0], queue_limit=limit)
    with pytest.raises(InputError, match=message):
        chosen(result, 0, None, shed_load=True)


def test_apply_sets_the_limit_and_takes_it_out_again(tmp_path):
    file = saved(tmp_path, ALL["one-line"])
    result, _ = winner(samples.study(tmp_path / "study", trials=2), file, TODAY)
    promising(result.trials[1], in_flight=40, queue_limit=48)
    result.confirmations.clear()
    samples.amend(result, outcome=None)
    assert apply(result, chosen(result, 1, None, shed_load=True)).changes == ["set --max-num-queued-reqs 48"]
    apply(result, chosen(result, 1, None))
    assert file.read_text() == ALL["one-line"]
