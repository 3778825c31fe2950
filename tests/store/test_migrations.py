"""Studies as earlier releases wrote them, with the stand-in engine. Every later release must open them whole.

`format-1` and `format-1-searching` are of release 4962e7b. All that is in `99ae378` is of that release.
"""

import errno
import json
import os
import shlex
import shutil
import signal
from pathlib import Path

import msgspec
import pytest

import autotune
from autotune import export, report
from autotune.jobs.anew import refusal_to_go_on
from autotune.jobs.compare import compare_all
from autotune.store.folder import locked
from tests import samples
from tests.cli.test_main import invoke

HERE = Path(__file__).parent
STUDIES = sorted(
    str(file.parent.relative_to(HERE))
    for folder in ("format-1", "format-1-searching", "99ae378")
    for file in (HERE / folder).rglob("study.json")
)


def copied(name, to, root):
    """With `root` in place of the folder in which it was run."""
    shutil.copytree(HERE / name, to)
    for file in *to.rglob("*.json"), *to.rglob("*.yaml"):
        file.write_text(file.read_text().replace("/srv/example", str(root)))
    return to


def within(stored, read):
    """Whether everything stored was read back; what is read may have more fields."""
    if isinstance(stored, dict):
        return all(key in read and within(value, read[key]) for key, value in stored.items())
    if isinstance(stored, list):
        return len(stored) == len(read) and all(map(within, stored, read))
    return stored == read


def files(folder):
    return {file: file.read_bytes() for file in folder.rglob("*.json")}


def contents(result):
    return result.manifest, result.trials, result.confirmations


@pytest.mark.parametrize("name", STUDIES)
def test_a_study_opens_whole_and_every_command_reads_it(name, tmp_path):
    folder = copied(name, tmp_path / "study", tmp_path)
    before = {file: json.loads(text) for file, text in files(folder).items()}
    result = autotune.load(folder)
    manifest, now = before.pop(folder / "study.json"), json.loads((folder / "study.json").read_text())

    launches = [before[file] for kind in ("trials", "confirmations") for file in sorted(folder.glob(f"{kind}/*.json"))]
    assert launches and within(launches, json.loads(msgspec.json.encode(result.trials + result.confirmations)))
    assert (manifest.pop("format"), now["format"]) == (1, 2)
    notes, remarks = manifest.pop("notes"), manifest.pop("remarks", [])
    assert (result.notes, result.warnings) == (notes, [note for note in notes if note not in remarks])
    (manifest["outcome"] or {}).pop("loads", None)  # They become promises, which the next test checks.
    assert within(manifest, now)
    assert within({"arrivals": "closed", "objective": "goodput", "quality_tolerance": 0.05}, now["spec"])
    assert contents(autotune.load(folder)) == contents(result)

    assert result.load_unit == "users" and result.time_spent_s["probes"] > 0
    assert json.loads(invoke("show", folder, "--json").stdout)["winner"]["trial"] == result.winner.trial
    assert all("vllm" in export.export(result, result.winner, kind) for kind in export.FILE_NAMES if kind != "config")
    assert all("vllm" in report.render(result, kind) for kind in ("html", "md", "csv"))
    finished = result.verdict != "unfinished"
    compared = compare_all([result, result], {})
    assert compared.verdict == ("no_clear_change" if finished else "not_comparable")
    assert ("cannot go on" in result.outcome.reason) != finished


@pytest.mark.parametrize("name", STUDIES)
def test_its_figures_are_those_that_release_99ae378_gave(name, tmp_path):
    result = autotune.load(copied(name, tmp_path / "study", tmp_path))
    samples.amend(result, {"demand": 2000})
    for side, then in json.loads((HERE / "99ae378/figures.json").read_text())[name].items():
        now = result.to_dict()[side]
        assert now["fleet"]["max_load_per_replica"] == pytest.approx(then.pop("most"))
        # Energy is now that of one probe, where it was the mean speed over one probe's power.
        assert (now["tokens_per_joule"] or 0) == pytest.approx(then.pop("tokens_per_joule") or 0, rel=0.01)
        assert {key: now[key] for key in then} == pytest.approx(then)


def test_a_study_of_a_kubernetes_manifest_still_patches_it(tmp_path):
    text = (HERE / "99ae378/deployment.yaml").read_text()
    (tmp_path / "deployment.yaml").write_text(text.replace("/srv/example", str(tmp_path)))
    result = autotune.load(copied("99ae378/manifest", tmp_path / "study", tmp_path))
    assert "--flavour" in export.export(result, result.winner, "patch")


def test_a_baseline_of_the_first_release_becomes_a_deployment(tmp_path):
    file = copied("format-1", tmp_path / "study", tmp_path) / "study.json"
    stored = json.loads(file.read_text())
    stored["spec"]["baseline"] = "TEAM=search vllm serve m -tp=2"
    file.write_text(json.dumps(stored))
    spec = autotune.load(file.parent).manifest.spec
    assert (spec.deployed.engine, spec.deployed.command) == ("vllm", "TEAM= vllm serve m -tp 2")


@pytest.mark.parametrize("name", ["format-1", "99ae378/finished"])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_kill_at_any_point_of_a_migration_loses_nothing(name, tmp_path):
    whole = contents(autotune.load(copied(name, tmp_path / "whole", tmp_path)))
    writes = len(files(tmp_path / "whole"))
    for point in range(2 * writes):
        folder = copied(name, tmp_path / str(point), tmp_path)
        if not (child := os.fork()):
            migrate_until_killed(folder, point)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        assert json.loads((folder / "study.json").read_text())["format"] == (2 if point == 2 * writes - 1 else 1)
        assert contents(autotune.load(folder)) == whole


def migrate_until_killed(folder, point):
    """The points are those just before and just after each file is replaced."""
    replace, points = Path.replace, iter(range(point))

    def step():
        if next(points, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)

    Path.replace = lambda *paths: (step(), replace(*paths), step())
    try:
        autotune.load(folder)
    finally:
        os._exit(0)


def test_a_study_that_is_running_or_read_only_opens_and_stays_as_it_is(tmp_path, monkeypatch):
    folder = copied("format-1", tmp_path / "study", tmp_path)
    before = files(folder)
    with locked(folder, "An earlier release"):
        running = autotune.load(folder)

    def refuse(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    with monkeypatch.context() as patched:  # Root may write wherever a mode forbids it.
        patched.setattr(os, "open", refuse)
        read_only = autotune.load(folder)
    assert files(folder) == before
    assert contents(running) == contents(read_only) == contents(autotune.load(folder))


def test_what_the_new_baseline_cannot_hold_is_named(tmp_path):
    result = autotune.load(copied("99ae378/interrupted", tmp_path / "study", tmp_path))
    spec = autotune.StudySpec(baseline="TEAM=hunter-22 vllm serve m --api-key hunter-33")
    assert "lacks your baseline's TEAM, --api-key" in str(refusal_to_go_on(result, spec, []))
    assert "hunter" not in (result.study / "anew.yaml").read_text()


@pytest.mark.slow
def test_a_half_done_study_keeps_its_trials_and_the_command_that_it_gives_starts_from_the_best(lab):
    folder = copied("99ae378/interrupted", lab.path / "runs/interrupted", lab.path)
    before = autotune.load(folder).trials
    study = lab.study("cab", name="interrupted", slo="tpot_p95=60ms", sampler="grid")
    said = lab.autotune("run", study, code=2).stderr
    assert "cannot go on" in said and "best trial, number 1" in said
    assert (autotune.load(folder).trials, lab.events()) == (before, [])

    anew = lab.json(*shlex.split(said.splitlines()[-1])[1:], "--trials", 1, "--arrivals", "closed")
    assert (anew["study"], anew["baseline"]["knobs"]["flavour"]) == (f"{folder}-anew", "c")


@pytest.mark.slow
def test_a_finished_study_gives_its_result_again_until_something_changes(lab):
    copied("99ae378/finished", lab.path / "runs/finished", lab.path)
    lab.engine("vllm", version="0.33.0")
    lab.environment["OMP_NUM_THREADS"] = "1"  # As when the study was made.
    study = lab.study("c", name="finished", slo="tpot_p95=60ms", trials=2)
    assert (lab.json("run", study)["verdict"], lab.events()) == ("better", [])
    assert "anew.yaml" in lab.autotune("run", study, "--trials", 3, code=2).stderr
    assert "arrivals: closed -> bursty" in lab.autotune("run", study, "--arrivals", "bursty", code=2).stderr
