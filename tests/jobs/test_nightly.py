import json
import os
import shlex
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from prometheus_client.parser import text_string_to_metric_families

from autotune.bench.loop import simulate
from autotune.errors import InputError
from autotune.jobs import champion, notify
from autotune.jobs.nightly import nightly
from autotune.measure.runtime.server import free_port
from autotune.spec.nightly import Notify, read_nightly
from autotune.store.folder import Folder, locked
from autotune.store.history import History, Night, prune_logs
from autotune.store.journal import Journal
from autotune.store.result import load
from autotune.study.prepare.images import wanted_images
from autotune.study.prepare.prepared import Prepared
from autotune.study.prepare.request import Request
from benchmarks import simulation
from tests.standin.lab import is_running, until
from tests.standin.world import Scripted, by_flavour, setup_of
from tests.store.test_migrations import copied

SECRET = "/services/T0000/B0000/s3cr3t-of-the-hook"


@pytest.fixture
def webhook(monkeypatch):
    """As Slack's: it takes a JSON object with a `text`. It first answers with each of `statuses`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            assert (self.path, self.headers["Content-Type"], list(body)) == (SECRET, "application/json", ["text"])
            status = server.statuses.pop(0) if server.statuses else 200
            server.texts += [body["text"]] if status == 200 else []
            self.send_response(status)
            self.end_headers()

    monkeypatch.setattr(notify, "_PAUSES_S", (0, 0, 0))
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.texts, server.statuses = f"http://127.0.0.1:{server.server_port}{SECRET}", [], []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def metrics(folder, job):
    families = text_string_to_metric_families((folder / "autotune.prom").read_text())
    samples = (sample for family in families for sample in family.samples if sample.labels["name"] == job)
    return {sample.name.removeprefix("autotune_"): sample.value for sample in samples}


def holds(folder, text):
    return any(text.encode() in file.read_bytes() for file in folder.rglob("*") if file.is_file())


@pytest.mark.slow
def test_three_nights_give_a_champion_then_no_change_then_a_regression(lab, webhook):
    lab.environment["AUTOTUNE_WEBHOOK_URL"] = webhook.url
    baseline = f"vllm serve {lab.model} --max-num-seqs 16"  # Or its first probes would flood a busy machine.
    job = json.loads(lab.study(["fast"], slo="tpot_p95=60ms", baseline=baseline).read_text())
    del job["budget"]
    file = lab.path / "nightly.yaml"
    file.write_text(json.dumps({"budget": "10m", "jobs": [{"name": "broken", "model": "./gone/model"}, job]}))

    def install(version, speed):
        rules = [{"when": {"flavour": "fast"}, "speed": speed}]
        lab.engine("vllm", tpot_ms=24, per_user_ms=1, version=version, rules=rules)

    install("0.33.0", 2)
    broken, first = lab.json("nightly", file, code=1)["jobs"]
    assert (broken["status"], first["status"]) == ("failed", "first_champion"), first["detail"]
    assert [text.partition(".")[0] for text in webhook.texts] == [
        "autotune, job broken: failed",
        "autotune, job study: first champion",
    ]
    assert "x the baseline. It serves " in webhook.texts[1]
    assert "flavour: unset -> fast" in first["not_deployed"] and "is not the champion" in webhook.texts[1]
    assert metrics(lab.path / "nightly", "study").items() >= {"new_champion": 1, "champion_not_deployed": 1}.items()
    script = lab.path / "nightly/study/champion/serve.sh"
    exported = script.read_text()
    assert "--flavour fast" in exported

    job["baseline"] = shlex.join(json.loads(script.with_name("deployment.json").read_text())["command"])
    file.write_text(json.dumps({"budget": "10m", "jobs": [{"name": "broken"}, job]}))
    install("0.33.0", 2.6)  # At an equal speed, the tests beside this one could cause a real regression.
    (second,) = lab.json("nightly", file, "--job", "study")["jobs"]
    assert (second["status"], second["not_deployed"], len(webhook.texts)) == ("no_change", [], 2)
    assert metrics(lab.path / "nightly", "broken")["failed"] == 1, "a job that did not run keeps its last night"
    file.write_text(json.dumps({"budget": "10m", "jobs": [job]}))

    install("0.34.0", 1.2)
    (third,) = lab.json("nightly", file, code=4)["jobs"]
    assert (third["status"], third["what_changed"]) == ("regression", ["vllm: 0.33.0 -> 0.34.0"])
    assert script.read_text() == exported
    (told,) = webhook.texts[2:]
    assert told.startswith("autotune, job study: regression.") and "vllm: 0.33.0 -&gt; 0.34.0" in told
    assert not holds(lab.path / "nightly", SECRET)

    assert "regression" in (lab.path / "nightly/summary.md").read_text()
    assert "study" in (lab.path / "nightly/trend.html").read_text()
    assert metrics(lab.path / "nightly", "study")["regression"] == 1
    nights = lab.path / "nightly/study/nights"
    assert "The baseline is the job's champion" in lab.autotune("export", nights / second["study"]).stdout
    assert lab.json("compare", nights / first["study"], nights / third["study"], code=4)["change"]["high"] < 1
    with locked(lab.path / "nightly", "A test"):
        assert "already running" in lab.autotune("nightly", file, code=1).stderr


@pytest.mark.slow
def test_a_champion_of_an_earlier_release_is_measured_anew_and_is_no_regression(lab):
    copied("99ae378/nightly", lab.path / "nightly/chat", lab.path)
    job = json.loads(lab.study("c", name="chat", slo="tpot_p95=60ms", trials=1, arrivals="poisson").read_text())
    (lab.path / "nightly.yaml").write_text(json.dumps({"jobs": [job]}))
    lab.engine("vllm", version="0.33.0", rules=[{"when": {"flavour": "c"}, "speed": 1.5}])  # It had 3.
    (night,) = lab.json("nightly", "nightly.yaml")["jobs"]
    assert (night["status"], night["champion"]) == ("no_change", night["study"])
    assert "measured anew" in night["detail"]
    result = load(lab.path / "nightly/chat/nights" / night["study"])
    assert (result.manifest.spec.pattern, result.baseline.knobs["flavour"]) == ("poisson", "c")


@pytest.fixture
def simulated_night(tmp_path, webhook, monkeypatch):
    """Runs a night of the job `chat` on the simulated bench, where each flavour has the given speed."""
    job = {"name": "chat", "model": "model", "budget": "1h"}
    (file := tmp_path / "nightly.yaml").write_text(json.dumps({"jobs": [job], "notify": {"webhook": webhook.url}}))

    def night(accept=False, space=None, **speeds):
        def run_study(spec, tonight):
            setup = setup_of(space or {"flavour": ["fast"]})
            prepared = tonight.recall(Prepared(setup, None, None, None, simulation.manifest_of(setup)))
            journal = Journal(prepared.manifest)
            result = simulate(simulation.study(prepared.setup, Scripted(by_flavour(**speeds)), journal))
            for record in result.manifest, *result.trials, *result.confirmations:
                Folder(spec.folder).save(record)
            return load(spec.folder)

        monkeypatch.setattr(champion, "run_study", run_study)
        return nightly(file, accept)[0]

    return night


@pytest.mark.slow
def test_people_hear_once_of_a_champion_and_once_of_a_regression(simulated_night, webhook):
    nights = [simulated_night(fast=speed).status for speed in (1.6, 1.6, 1.25)]
    assert nights == ["first_champion", "no_change", "regression"]
    told = [text.partition(".")[0] for text in webhook.texts]
    assert told == ["autotune, job chat: first champion", "autotune, job chat: regression"]
    assert [simulated_night(accept, fast=1.25).status for accept in (True, False)] == ["no_change", "no_change"]


@pytest.mark.slow
def test_a_second_night_does_not_search_again_and_takes_at_most_half_the_time(simulated_night):
    first, second = (simulated_night(space={"flavour": ["fast", "a", "b"]}, fast=1.6) for _ in range(2))
    assert second.status == "no_change" and second.gpu_minutes <= first.gpu_minutes / 2


@pytest.mark.slow
def test_people_hear_that_a_champion_lowers_precision(simulated_night, webhook):
    space = {"small": {"bundle": True, "values": [{"flavour": "fast", "kv-cache-dtype": "fp8"}]}}
    assert simulated_night(space=space, fast=1.6).status == "first_champion"
    assert "x the baseline. It lowers precision" in webhook.texts[0]


def test_the_new_measure_is_no_regression_and_sets_the_standard_for_the_next_night(simulated_night, tmp_path):
    history = copied("99ae378/nightly", tmp_path / "nightly/chat", tmp_path)
    (file,) = history.glob("nights/*/study.json")
    text = file.read_text().replace(f"{tmp_path}/model", "model").replace("tpot_p95=60ms", "tpot_p95=20ms")
    file.write_text(json.dumps(json.loads(text) | {"context": None}))
    for trial in history.glob("nights/*/*/*.json"):
        trial.write_text(trial.read_text().replace('"c"', '"fast"'))
    closed = load(file.parent).winner.output_tok_per_s

    first = simulated_night(fast=0.7)
    assert (first.status, first.champion) == ("no_change", first.study) and "measured anew" in first.detail
    assert first.output_tok_per_s < 0.9 * closed
    assert simulated_night(fast=0.5).status == "regression"


def night_told(folder, **how):
    """A night whose one job is skipped, for lack of time."""
    file = folder / "nightly.yaml"
    file.write_text(json.dumps({"budget": "1s", "jobs": [{"name": "a", "model": "m"}], "notify": how}))
    (night,) = nightly(file)
    assert History(folder / "nightly/a").nights()[-1] == night
    assert metrics(folder / "nightly", "a")["notification_failed"] == bool(night.not_notified)
    return night


@pytest.mark.parametrize(("statuses", "why"), [([429, 503], None), ([500] * 3, "500"), ([404], "404"), ([302], "302")])
def test_a_busy_webhook_is_tried_again_and_a_failed_one_loses_nothing(tmp_path, webhook, capfd, statuses, why):
    webhook.statuses = list(statuses)
    night = night_told(tmp_path, webhook=webhook.url, command="cat > told.json; echo done")
    assert [why in each for each in night.not_notified] == [True] * bool(why)
    assert (len(webhook.texts), webhook.statuses) == (not why, [])
    told = json.loads((tmp_path / "told.json").read_text())
    assert (told["status"], told["text"]) == ("skipped", "autotune, job a: skipped. The budget left no time for it.")
    assert "done" in capfd.readouterr().err


def test_an_absent_webhook_and_a_failing_or_endless_command_are_named_without_the_secret(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(notify, "_PAUSES_S", (0,))
    monkeypatch.setenv("HOOK", f"http://127.0.0.1:{free_port()}{SECRET}")
    absent, failed = night_told(tmp_path, webhook="${HOOK}", command="exit 3").not_notified
    assert "no answer (ConnectionError)" in absent and "exited with 3" in failed
    assert SECRET not in "".join(capfd.readouterr()) and not holds(tmp_path / "nightly", SECRET)

    monkeypatch.setattr(notify, "_COMMAND_TIMEOUT_S", 0.5)
    assert "was stopped" in night_told(tmp_path, command="sleep 600 & echo $! > pid; wait").not_notified[0]
    until(lambda: not is_running(int((tmp_path / "pid").read_text())))


def test_an_engines_text_mentions_nobody(tmp_path, webhook):
    night = Night("a", "2026-01-01T00:00:00+00:00", "failed", "<!channel> & more")
    assert notify.notify(night, Notify(webhook=webhook.url), tmp_path) == []
    assert webhook.texts == ["autotune, job a: failed. &lt;!channel&gt; &amp; more"]


@pytest.mark.parametrize(
    "given", [f"https://x{SECRET}", {"url": f"https://x{SECRET}"}, {"webhook": f"x{SECRET}"}, {"webhook": "${UNSET}"}]
)
def test_a_mistake_in_notify_is_refused_without_quoting_it(tmp_path, given):
    (file := tmp_path / "nightly.yaml").write_text(json.dumps({"jobs": [{"name": "a", "model": "m"}], "notify": given}))
    with pytest.raises(InputError, match="webhook") as refusal:
        read_nightly(file)
    assert SECRET not in str(refusal.value)


def test_the_oldest_logs_go_first_and_results_stay(tmp_path):
    for age in range(3):
        folder = tmp_path / f"job/nights/{age}/trials"
        folder.mkdir(parents=True)
        for name in "0000.log", "0000.json":
            (folder / name).write_bytes(bytes(400_000))
            os.utime(folder / name, (1000 - age, 1000 - age))
    prune_logs(tmp_path, keep_mb=1)
    assert sorted(file.parts[-3] for file in tmp_path.rglob("*.log")) == ["0", "1"]
    assert len(list(tmp_path.rglob("*.json"))) == 3


def test_jobs_share_defaults_and_need_names_of_their_own(tmp_path):
    file = tmp_path / "nightly.yaml"
    file.write_text("defaults: {gpus: 4, set: {a: 1}}\njobs:\n- {name: x, model: m, set: {b: 2}}\n")
    job = read_nightly(file).jobs["x"]
    assert (job.gpus, job.set) == (4, {"a": 1, "b": 2})
    assert all(image.pull for image in wanted_images(Request.of(job.model_copy(update={"image": ["i"]})), {})[0])
    with pytest.raises(InputError, match=r"has no job y\. Choose from: x"):
        read_nightly(file, ["y"])
    file.write_text("jobs:\n- {name: x, model: m}\n- {name: x, model: n}\n")
    with pytest.raises(InputError, match=r"job 2.*name of its own"):
        read_nightly(file)
