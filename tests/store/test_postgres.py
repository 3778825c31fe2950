"""A study on a real PostgreSQL server, which the test starts on loopback."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import optuna
import psycopg
import pytest

from autotune.measure.runtime.server import free_port
from tests.standin.lab import until

pytestmark = pytest.mark.slow
PASSWORD = "pa55-w0rd-of-the-db"


class Postgres:
    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.tools = Path(shutil.which("pg_ctl") or max(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"))).parent
        self.user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
        self.url = f"postgresql://tuner:{PASSWORD}@127.0.0.1:{self.port}/postgres"
        folder.chmod(0o777)
        (folder / "password").write_text(PASSWORD)
        self.run("initdb", "-U", "tuner", "-A", "scram-sha-256", "--pwfile", "password", "--no-sync")

    def run(self, tool, *arguments):
        command = [self.tools / tool, "-D", "data", *arguments]
        subprocess.run(command, cwd=self.folder, user=self.user, check=True, stdout=subprocess.DEVNULL)

    def start(self):
        self.run("pg_ctl", "-w", "-l", "log", "-o", f"-h 127.0.0.1 -p {self.port} -k ''", "start")

    def stop(self):
        self.run("pg_ctl", "-w", "-m", "immediate", "stop")


@pytest.fixture
def postgres():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        server = Postgres(Path(folder))
        server.start()
        yield server
        if (server.folder / "data/postmaster.pid").exists():
            server.stop()


def test_a_study_survives_a_database_restart_and_resumes_from_the_database_alone(lab, postgres):
    def finished():
        return sum(
            json.loads(file.read_text())["state"] != "running" for file in lab.path.glob("runs/study/trials/*.json")
        )

    slow = [{"when": {"flavour": name}, "speed": 0.5, "start_s": 4} for name in "abc"]
    lab.engine("vllm", rules=slow)
    study = lab.study("abc", sampler="grid", slo="tpot_p95=100ms", trials=3)
    arguments = ["run", study, "--storage", postgres.url]
    driver = lab.start(*arguments)
    until(lab.events)
    assert "already running" in lab.autotune(*arguments, "--dir", "elsewhere", code=1).stderr
    postgres.stop()
    before = finished()
    until(lambda: finished() > before or driver.poll() is not None)
    postgres.start()
    said = lab.finish(driver).stderr
    first = lab.json("show", "study")
    assert "database unavailable" in said
    assert PASSWORD not in said
    assert not [
        file for file in lab.path.glob("runs/**/*") if file.is_file() and PASSWORD.encode() in file.read_bytes()
    ]

    shutil.rmtree(lab.path / "runs")
    resumed = lab.json(*arguments, "--trials", 4)
    assert resumed["trials"][:3] == first["trials"]
    assert len(resumed["trials"]) == 4
    stored = optuna.load_study(study_name="study", storage=postgres.url.replace("postgresql", "postgresql+psycopg"))
    assert [trial.value for trial in stored.trials] == [trial["score"] for trial in resumed["trials"]]

    wrong = lab.autotune("run", study, "--storage", postgres.url.replace(PASSWORD, "not-the-password"), code=1).stderr
    assert "authentication failed" in wrong
    assert "not-the-password" not in wrong


def test_a_half_done_study_of_the_first_release_comes_whole_out_of_the_database(lab, postgres):
    dump = Path(__file__).with_name("format-1-confirming.sql").read_text()
    with psycopg.connect(postgres.url) as connection:
        connection.execute(dump.replace("/srv/example", str(lab.path)))
    study = lab.study("c", ["speculative-config"], slo="tpot_p95=30ms")
    assert "from its best trial, number 1" in lab.autotune("run", study, "--storage", postgres.url, code=2).stderr
    result = lab.json("show", "study")
    assert (len(result["trials"]), len(result["confirmations"]), lab.events()) == (2, 2, [])
