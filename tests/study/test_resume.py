"""Studies in a real folder and database, on the simulated bench: cut off, damaged and resumed."""

import asyncio
import json
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock
from wsgiref.util import setup_testing_defaults

import optuna
import optuna_dashboard
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from sqlalchemy import Engine, event

import autotune
from autotune.bench.loop import simulate
from autotune.report.narration import Narrator
from autotune.store.stored import StoredJournal
from benchmarks.simulation import manifest_of, study
from tests.standin.world import Scripted, by_flavour, setup_of

pytestmark = pytest.mark.slow
CAUSES = ["gpu_busy", "port_in_use", "worker_lost", "node_lost", "crash", "hang", "out_of_memory", "request_error"]


class Killed(BaseException):
    """As by SIGKILL: nothing more is written."""


@pytest.fixture(autouse=True, scope="module")
def without_waiting_for_the_disk():
    """These studies are cut off by exceptions, so what has reached the disk makes no difference."""

    def relax(connection, _):
        connection.executescript("PRAGMA synchronous = OFF; PRAGMA journal_mode = MEMORY")

    event.listen(Engine, "connect", relax)
    with mock.patch("os.fsync"):
        yield
    event.remove(Engine, "connect", relax)


def run(setup, world, folder, interrupt_s=None, writes=None):
    journal = StoredJournal(manifest_of(setup), folder, None, "study")
    save, left = journal._write, iter(range(writes or 10**9))

    def save_until_killed(record):
        if next(left, None) is None:
            raise Killed
        save(record)

    async def until_interrupted():
        return await asyncio.wait_for(study(setup, world, journal), interrupt_s)

    journal._write, journal.listener = save_until_killed, Narrator(journal.result, lambda: 0)
    try:
        with suppress(TimeoutError, Killed):
            simulate(until_interrupted())
    finally:
        journal.close(patient=False)
    return autotune.load(folder)


def in_optuna(folder):
    return optuna.load_study(study_name="study", storage=f"sqlite:///{folder}/optuna.db").trials


@settings(max_examples=12, phases=[Phase.generate])
@given(
    faults=st.dictionaries(st.integers(0, 40), st.sampled_from(CAUSES), max_size=8),
    cuts=st.lists(
        st.integers(1, 500).map(lambda s: (s, None)) | st.integers(1, 30).map(lambda n: (None, n)), max_size=3
    ),
    nodes=st.sampled_from([[1], [4], [2, 2]]),
    minutes=st.sampled_from([6, 12, 60]),
    slo=st.sampled_from([None, "tpot_p95=20ms"]),
)
def test_whatever_fails_nothing_is_lost_nothing_is_judged_without_the_standard_and_the_budget_holds(
    faults, cuts, nodes, minutes, slo
):
    setup = setup_of({"flavour": ["slow", "fast"], "quantization": ["fp8"]}, nodes, budget=f"{minutes}m", slo=slo)
    steps, kept, spent_s = iter(range(10**6)), {}, 0
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def fails(launch, load):
            if load and json.loads((folder / "study.json").read_text())["standard"] is None:
                probed = [number for number in launch.world.live if launch.world.launches[number].probes]
                assert (load, slo, probed) == (1, None, []), "only the probe that the limits are derived from"
            return faults.get(next(steps))

        for cut in [*cuts, (None, None)]:
            world = Scripted(
                lambda launch: by_flavour(slow=0.7, fast=1.6)(launch) * (2 if "quantization" in launch.flags else 1),
                damaged=lambda launch: "quantization" in launch.flags and "flavour" in launch.flags,
                fails=fails,
            )
            result = run(setup, world, folder, *cut)
            assert not world.live
            launches = {(each.role, each.number): each for each in result.trials + result.confirmations}
            for key, before in kept.items():
                assert launches[key].probes[: len(before.probes)] == before.probes
                assert before.state == "running" or launches[key].config == before.config
                assert before.state == "running" or launches[key].score == before.score
            assert spent_s <= result.manifest.spent_s <= 60 * minutes
            kept, spent_s = launches, result.manifest.spent_s
            if result.manifest.outcome:
                break

        assert result.manifest.outcome
        standard = result.manifest.standard
        if standard is not None and not result.trial(standard).lossy:
            assert all(
                trial.quality and trial.quality.passed for trial in result.trials if trial.lossy and trial.probes
            )
        if result.verdict == "better" and result.gain:
            assert result.winner.knobs["flavour"] != "slow"
        told = [trial for trial in in_optuna(folder) if trial.state.name != "WAITING"]
        assert [trial.number for trial in told] == [trial.number for trial in result.trials]
        assert [trial.value or None for trial in told] == [trial.score for trial in result.trials]


@pytest.fixture
def finished(tmp_path):
    setup = setup_of({"flavour": ["a", "b", "c"]}, sampler="grid", trials=3)
    assert run(setup, Scripted(by_flavour(a=1.5, b=1.85)), tmp_path).winner.trial == 2
    return tmp_path


def go_on(folder):
    manifest = json.loads((folder / "study.json").read_text())
    (folder / "study.json").write_text(json.dumps(manifest | {"outcome": None, "searched": None}))
    return run(setup_of({"flavour": ["a", "b", "c"]}, sampler="grid"), Scripted(by_flavour(a=1.5, b=1.85)), folder)


def test_a_deleted_record_comes_back_from_the_database(finished):
    before = autotune.load(finished).trials
    (finished / "trials/0001.json").unlink()
    assert go_on(finished).trials[:3] == before


@pytest.mark.parametrize("lost", [1, 2])
def test_a_lost_trials_number_is_never_used_again(finished, lost):
    (finished / f"trials/000{lost}.json").unlink()
    (finished / "optuna.db").unlink()
    result = go_on(finished)
    assert [trial.number for trial in result.trials] == [number for number in range(5) if number != lost]
    assert (result.verdict, result.winner.knobs["flavour"]) == ("better", "b")
    assert in_optuna(finished)[lost].state.name == "FAIL"


def test_a_truncated_database_is_rebuilt_from_the_records(finished):
    database = finished / "optuna.db"
    database.write_bytes(database.read_bytes()[:5000])
    result = go_on(finished)
    assert [trial.value or None for trial in in_optuna(finished)] == [trial.score for trial in result.trials]


def test_the_dashboard_shows_the_confirmed_winner_and_not_a_lucky_loser(tmp_path):
    def speed(launch):
        return by_flavour(lucky=0.9 if launch.nth else 3, sound=2)(launch)

    result = run(setup_of({"flavour": ["lucky", "sound"]}), Scripted(speed), tmp_path)
    assert (result.ranked[0].flags["flavour"], result.winner.knobs["flavour"]) == ("lucky", "sound")
    request = {"PATH_INFO": "/api/studies/1"}
    setup_testing_defaults(request)
    shown = json.loads(b"".join(optuna_dashboard.wsgi(f"sqlite:///{tmp_path}/optuna.db")(request, lambda *_: None)))
    assert [trial["number"] for trial in shown["best_trials"]] == [result.winner.trial]
    assert sorted(trial["state"] for trial in shown["trials"]) == ["Complete", "Pruned", "Pruned"]
