import json
import os

import pytest
from prometheus_client.parser import text_string_to_metric_families

from autotune.errors import InputError
from autotune.spec.nightly import read_nightly
from autotune.store.folder import locked
from autotune.store.history import prune_logs


@pytest.mark.slow
def test_three_nights_give_a_champion_then_no_change_then_a_regression(lab):
    job = json.loads(lab.study(["fast"], slo="tpot_p95=60ms").read_text())
    del job["budget"]
    file = lab.path / "nightly.yaml"
    file.write_text(json.dumps({"budget": "10m", "jobs": [job | {"name": "broken", "model": "./gone/model"}, job]}))
    slower = {"tpot_ms": 24, "per_user_ms": 1}
    lab.engine("vllm", **slower, version="0.33.0", rules=[{"when": {"flavour": "fast"}, "speed": 2}])

    broken, first = lab.json("nightly", file, code=1)["jobs"]
    assert (broken["status"], first["status"]) == ("failed", "first_champion")
    champion = lab.path / "nightly/study/champion/serve.sh"
    exported = champion.read_text()
    assert "--flavour fast" in exported

    file.write_text(json.dumps({"budget": "10m", "jobs": [job]}))
    (second,) = lab.json("nightly", file)["jobs"]
    assert second["status"] == "no_change"
    assert second["gpu_minutes"] <= first["gpu_minutes"] / 2

    lab.engine("vllm", **slower, version="0.34.0", rules=[{"when": {"flavour": "fast"}, "speed": 1.2}])
    (third,) = lab.json("nightly", file, code=4)["jobs"]
    assert (third["status"], third["what_changed"]) == ("regression", ["vllm: 0.33.0 -> 0.34.0"])
    assert champion.read_text() == exported

    assert "regression" in (lab.path / "nightly/summary.md").read_text()
    assert "study" in (lab.path / "nightly/trend.html").read_text()
    families = text_string_to_metric_families((lab.path / "nightly/autotune.prom").read_text())
    assert {family.name: family.samples[0].value for family in families}["autotune_regression"] == 1
    nights = lab.path / "nightly/study/nights"
    assert lab.json("compare", nights / first["study"], nights / third["study"], code=4)["change"]["high"] < 1
    with locked(lab.path / "nightly", "A test"):
        assert "already running" in lab.autotune("nightly", file, code=1).stderr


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
    file.write_text("jobs:\n- {name: x, model: m}\n- {name: x, model: n}\n")
    with pytest.raises(InputError, match=r"job 2.*name of its own"):
        read_nightly(file)
