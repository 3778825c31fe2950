"""A study as the first release wrote it, with the stand-in engine. Every later release must open it whole."""

import json
import shutil
from pathlib import Path
from wsgiref.util import setup_testing_defaults

import msgspec
import optuna
import optuna_dashboard
import pytest

import autotune
from autotune import export, report
from autotune.errors import AutotuneError, InputError
from autotune.store.folder import Folder
from autotune.store.stored import StoredJournal, stored_manifest

STORED = Path(__file__).with_name("format-1")


def within(stored, read):
    """Whether everything stored was read back; what is read may have more fields."""
    if isinstance(stored, dict):
        return all(key in read and within(value, read[key]) for key, value in stored.items())
    if isinstance(stored, list):
        return len(stored) == len(read) and all(map(within, stored, read))
    return stored == read


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(STORED, tmp_path / "study")


def test_format_1_opens_whole(folder):
    result = autotune.load(folder)
    files = [folder / "study.json", *sorted(folder.glob("trials/*.json")), *sorted(folder.glob("confirmations/*.json"))]
    records = msgspec.to_builtins([result.manifest, *result.trials, *result.confirmations])
    assert within([json.loads(file.read_text()) for file in files], records)
    assert (result.verdict, result.winner.knobs["kv-cache-dtype"]) == ("better", "fp8")
    assert all("fp8" in export.export(result, result.winner, kind) for kind in export.FORMATS)
    assert all("out_of_memory" in report.render(result, kind).replace("\\", "") for kind in ("html", "csv"))
    assert len(optuna.load_study(study_name="study", storage=f"sqlite:///{folder}/optuna.db").trials) == len(
        result.trials
    )


def test_optuna_dashboard_opens_it(folder):
    request = {"PATH_INFO": "/api/studies/1"}
    setup_testing_defaults(request)
    dashboard = optuna_dashboard.wsgi(f"sqlite:///{folder}/optuna.db")
    shown = json.loads(b"".join(dashboard(request, lambda *_: None)))
    assert [trial["state"] for trial in shown["trials"]] == ["Complete"] * 3
    assert shown["best_trials"][0]["number"] == autotune.load(folder).winner.trial


def test_format_1_opens_for_writing_with_its_settings_unchanged(folder):
    manifest = Folder(folder).manifest()
    assert autotune.StudySpec(**manifest.spec).stored() == manifest.spec
    StoredJournal(manifest, folder, None, "study").close(patient=False)
    assert autotune.load(folder).trials == autotune.load(STORED).trials


def test_the_manifest_is_found_where_only_the_database_is_left(folder):
    manifest = Folder(folder).manifest()
    (folder / "study.json").unlink()
    assert stored_manifest(folder, None, "study").workload_digest == manifest.workload_digest
    assert stored_manifest(folder / "new", f"sqlite:///{folder}/optuna.db", "study").created == manifest.created
    assert stored_manifest(folder / "new", None, "study") is None


def test_a_later_format_and_a_damaged_file_are_named(folder):
    (folder / "trials/0001.json").write_text("{")
    with pytest.raises(InputError, match=r"0001\.json cannot be read"):
        autotune.load(folder)
    (folder / "study.json").write_text(json.dumps(json.loads((folder / "study.json").read_text()) | {"spec": {}}))
    with pytest.raises(InputError, match=r"study\.json cannot be read: its spec names no model"):
        autotune.load(folder)
    (folder / "study.json").write_text('{"format": 2}')
    with pytest.raises(InputError, match="Upgrade autotune"):
        autotune.load(folder)


def test_a_full_disk_gives_up_the_reserve_to_keep_the_result_in_hand(folder, monkeypatch):
    journal, save = StoredJournal(Folder(folder).manifest(), folder, None, "study"), Folder.save

    def save_unless_full(self, record):
        if (folder / ".ballast").exists():
            raise OSError(28, "No space left on device")
        save(self, record)

    monkeypatch.setattr(Folder, "save", save_unless_full)
    journal.trials[0].bottleneck = "kept"
    with pytest.raises(AutotuneError, match="No space left"):
        journal.save(journal.trials[0])
    journal.close(patient=False)
    assert autotune.load(folder).trials[0].bottleneck == "kept"


@pytest.mark.slow
def test_a_study_of_the_first_release_resumes_its_search(lab):
    folder = shutil.copytree(STORED.with_name("format-1-searching"), lab.path / "runs/study")
    (folder / "study.json").write_text((folder / "study.json").read_text().replace("/srv/example", str(lab.path)))
    before = autotune.load(folder).trials
    lab.engine("vllm", version="0.33.0", rules=[{"when": {"flavour": "c"}, "speed": 3}])
    study = lab.study("abc", free=["speculative-config"], slo="tpot_p95=30ms")
    assert lab.json("run", study)["winner"]["knobs"]["flavour"] == "c"

    result = autotune.load(folder)
    assert result.manifest.workload_digest == "712bf13b471dddf3", "its prompts are still random tokens"
    assert (result.verdict, result.trials[:3], len(result.trials)) == ("better", before[:3], 4)
    stored = optuna.load_study(study_name="study", storage=f"sqlite:///{folder}/optuna.db")
    assert [trial.value or None for trial in stored.trials] == [trial.score for trial in result.trials]
    assert stored.best_trial.number == 3
