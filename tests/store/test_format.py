"""A study's files and its database: what is stored, and what is said when they are damaged."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from wsgiref.util import setup_testing_defaults

import optuna
import optuna_dashboard
import pytest

import autotune
from autotune.errors import AutotuneError, InputError
from autotune.spec.study import StudySpec
from autotune.store.folder import Folder
from autotune.store.journal import Journal
from autotune.store.stored import StoredJournal, stored_manifest
from tests import samples

STORED = Path(__file__).with_name("format-1")


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(STORED, tmp_path / "study")


def test_optuna_dashboard_opens_it(folder):
    request = {"PATH_INFO": "/api/studies/1"}
    setup_testing_defaults(request)
    dashboard = optuna_dashboard.wsgi(f"sqlite:///{folder}/optuna.db")
    shown = json.loads(b"".join(dashboard(request, lambda *_: None)))
    assert [trial["state"] for trial in shown["trials"]] == ["Complete"] * 3
    assert shown["best_trials"][0]["number"] == autotune.load(folder).winner.trial


def test_the_manifest_is_found_where_only_the_database_is_left(folder):
    manifest = Folder(folder).read().manifest
    (folder / "study.json").unlink()
    assert stored_manifest(folder, None, "study").workload_digest == manifest.workload_digest
    assert stored_manifest(folder / "new", f"sqlite:///{folder}/optuna.db", "study").created == manifest.created
    assert stored_manifest(folder / "new", None, "study") is None


def test_a_later_format_and_a_damaged_file_are_named(folder):
    kept = (folder / "trials/0001.json").read_text()
    (folder / "trials/0001.json").write_text("{")
    with pytest.raises(InputError, match=r"0001\.json cannot be read"):
        autotune.load(folder)
    (folder / "trials/0001.json").write_text(kept)
    (folder / "study.json").write_text(json.dumps(json.loads((folder / "study.json").read_text()) | {"spec": {}}))
    with pytest.raises(InputError, match=r"study\.json cannot be read: its setting model is missing"):
        autotune.load(folder)
    (folder / "study.json").write_text('{"format": 3}')
    with pytest.raises(InputError, match=r"has format 3, .* Upgrade autotune"):
        autotune.load(folder)


def test_a_full_disk_gives_up_the_reserve_to_keep_the_result_in_hand(folder, monkeypatch):
    journal, save = StoredJournal(Folder(folder).read().manifest, folder, None, "study"), Folder.save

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


def test_every_setting_is_stored_and_a_stored_one_is_not_held_to_the_rules_for_input(tmp_path):
    result = samples.study(tmp_path)
    samples.amend(result, StudySpec(model="m", space={"a": [1, 2]}, baseline="vllm serve m", gpu_price="H100=2"))
    Folder(tmp_path).save(result.manifest)
    stored = json.loads((tmp_path / "study.json").read_text())
    assert stored["spec"].keys() == {name for name, field in StudySpec.model_fields.items() if not field.exclude} - {
        "dir"
    }
    assert stored["spec"]["arrivals"] == result.manifest.spec.pattern
    assert autotune.load(tmp_path).manifest.spec.stored() == stored["spec"]

    stored["spec"] |= {"objective": "latency", "a_setting_of_old": 1}
    (tmp_path / "study.json").write_text(json.dumps(stored))
    assert autotune.load(tmp_path).objective == "latency"


def test_a_note_is_replaced_and_taken_back_by_its_key(tmp_path):
    journal = Journal(samples.study(tmp_path).manifest)
    journal.note("Slow.", "image a")
    journal.note("Slow.")
    journal.remark("Fast.", "image a")
    assert (journal.result().notes, journal.result().warnings) == (["Slow.", "Fast."], ["Slow."])
    journal.retract("image a")
    assert journal.result().notes == ["Slow."]
    with pytest.raises(AttributeError):
        journal.manifest.notes = []


def test_a_database_of_an_old_optuna_is_rebuilt_if_it_is_ours_and_named_if_it_is_the_users(folder):
    with closing(sqlite3.connect(folder / "optuna.db")) as database, database:
        database.execute("UPDATE alembic_version SET version_num = 'v2.6.0.a'")
    manifest = Folder(folder).read().manifest
    with pytest.raises(AutotuneError, match="optuna storage upgrade"):
        StoredJournal(manifest, folder, f"sqlite:///{folder}/optuna.db", "study")
    StoredJournal(manifest, folder, None, "study").close(patient=False)
    assert len(optuna.load_study(study_name="study", storage=f"sqlite:///{folder}/optuna.db").trials) == 3


def test_a_shared_database_keeps_every_record_through_a_crash_while_it_is_made_again(folder, tmp_path, monkeypatch):
    url, before, delete = f"sqlite:///{folder}/optuna.db", autotune.load(folder), optuna.delete_study

    def crash(**which):
        delete(**which)
        raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(optuna, "delete_study", crash)
        StoredJournal(before.manifest, folder, url, "study")
    StoredJournal(before.manifest, tmp_path / "elsewhere", url, "study").close(patient=False)
    after = autotune.load(tmp_path / "elsewhere")
    assert (after.trials, after.confirmations) == (before.trials, before.confirmations)
    assert optuna.get_all_study_names(url) == ["study"]


@pytest.mark.slow
def test_another_value_of_a_baselines_variable_is_another_study(lab):
    study = lab.study(trials=1)
    lab.autotune("run", study, "--baseline", f"TEAM_MODE=fast vllm serve {lab.model}")
    lab.autotune("run", study, "--baseline", f"TEAM_MODE=fast vllm serve {lab.model}")
    said = lab.autotune("run", study, "--baseline", f"TEAM_MODE=slow vllm serve {lab.model}", code=2).stderr
    assert "a variable of the baseline has another value" in said
