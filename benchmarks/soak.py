"""One study with the stand-in engine, killed at random moments and starved of disk; then a long one, for leaks.

Run from the checkout as `python -m benchmarks.soak`, as root: it mounts a small tmpfs to have a disk that can fill.
"""

import argparse
import importlib
import json
import random
import statistics
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import optuna
import psutil

standin = importlib.import_module("tests.standin.lab")  # The tests carry no types.


def lab_for(path: Path, trials: int) -> tuple[Any, Path]:
    path.mkdir()
    lab = standin.Lab(path)
    lab.gpus(2)
    lab.engine("vllm", ttft_ms=1, tpot_ms=1, per_user_ms=0)
    space = {
        "flavour": [f"f{number}" for number in range(trials // 4 + 1)],
        "max-num-batched-tokens": [512, 1024, 2048, 4096],
    }
    settings = {"objective": "latency", "concurrency": 4, "slo": None, "probe_time": "0.2s", "budget": "10h"}
    return lab, lab.study(free=["max-num-batched-tokens"], space=space, trials=trials, **settings)


def finished(lab: Any) -> dict[int, Any]:
    records = (json.loads(file.read_text()) for file in lab.path.glob("runs/study/trials/[0-9]*.json"))
    return {record["number"]: record for record in records if record["state"] != "running"}


def check_whole(lab: Any, trials: int) -> None:
    result = lab.json("show", "study")
    assert result["verdict"] != "unfinished"
    assert [trial["number"] for trial in result["trials"]] == list(range(trials))
    assert len({json.dumps(trial["knobs"]) for trial in result["trials"]}) == trials
    stored = optuna.load_study(study_name="study", storage=f"sqlite:///{lab.path}/runs/study/optuna.db")
    assert [trial.value for trial in stored.trials] == [trial["score"] for trial in result["trials"]]
    standin.until(lambda: not lab.survivors(), 30)


def kills(path: Path, count: int, rng: random.Random) -> None:
    trials = 6 * count
    lab, study = lab_for(path, trials)
    (runs := lab.path / "runs").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=200m", "tmpfs", runs], check=True)
    kept: dict[int, Any] = {}
    try:
        for round_ in range(count + 1):
            launches = len(lab.events())
            driver = lab.start("run", study, stderr=subprocess.DEVNULL if round_ != count // 2 else subprocess.PIPE)
            # One kill in three falls in the start-up, and the others among the trials.
            if round_ % 3 or round_ == count // 2:
                standin.until(lambda: len(lab.events()) > launches)  # noqa: B023
            if round_ == count // 2:
                with suppress(OSError), (runs / "filler").open("wb", buffering=0) as filler:
                    while filler.write(bytes(2**20)):
                        pass
                assert "No space left" in lab.finish(driver, code=1).stderr
                (runs / "filler").unlink()
            else:
                time.sleep(rng.uniform(0, 4))
                assert driver.poll() is None
                driver.kill()
                driver.wait()
            standin.until(lambda: not lab.survivors(), 30)
            now = finished(lab)
            assert all(now[number] == kept[number] for number in kept)
            kept = now
        lab.finish(lab.start("run", study), timeout_s=3600)
        assert all(finished(lab)[number] == kept[number] for number in kept)
        check_whole(lab, trials)
        print(f"{count} kills and a full disk: the {len(kept)} trials finished by then were kept, of {trials}.")
    finally:
        subprocess.run(["umount", "--lazy", runs], check=True)


def leaks(path: Path, trials: int) -> None:
    lab, study = lab_for(path, trials)
    driver = lab.start("run", study, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    seen: list[tuple[int, float, int, float, int]] = []
    while driver.poll() is None:
        with suppress(psutil.Error):
            main = psutil.Process(driver.pid)
            workers = [each for each in main.children(recursive=True) if "ray::Worker" in each.name()]
            begun = len(list(lab.path.glob("runs/study/trials/*.log")))
            own = main.memory_info().rss / 1e6, main.num_fds()
            theirs = sum(each.memory_info().rss for each in workers) / 1e6, sum(each.num_fds() for each in workers)
            seen += [(begun, *own, *theirs)] if workers else []
        time.sleep(1)
    assert driver.returncode == 0
    check_whole(lab, trials)
    print("trials   driver MB   its files   workers MB   their files")
    for low in range(0, trials, trials // 5):
        columns = list(zip(*(row for row in seen if low <= row[0] < low + trials // 5), strict=True))
        print(f"{low + trials // 5:6}", *(f"{statistics.median(column):11.0f}" for column in columns[1:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--trials", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.kills:
            kills(Path(folder, "kills"), arguments.kills, random.Random(arguments.seed))
        if arguments.trials:
            leaks(Path(folder, "leaks"), arguments.trials)


if __name__ == "__main__":
    main()
