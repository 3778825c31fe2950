"""benchmarks/search.py and study.py, as an outside referee and a reader of their tables see them."""

import json
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "search.py"
MODEL = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
MODEL |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
# An incomplete grid, each with loads of its own. The first fails to start, and the second is the best.
LOADS = {(1, "a"): [8, 32, 64], (2, "b"): [16, 64, 96, 128, 256], (2, "a"): [16, 64, 128], (4, "a"): [32, 128]}


def figures(tp, mode, load):
    tpot_ms = (10 + 0.2 * load) / tp * (0.8 if mode == "b" else 1)
    return [None] * 3 if load > 128 else [1000 * load / tpot_ms / 1.02, tpot_ms, 5 * tpot_ms]


def write_problem(folder, point):
    configs = [
        {"knobs": {"tensor-parallel-size": tp, "mode": mode}, "points": [point(tp, mode, load) for load in loads]}
        for (tp, mode), loads in LOADS.items()
    ]
    facts = {"model_config": MODEL, "weights": "fp8", "gpu": "A new card", "gpus": 4, "slo_tpot_ms": 13}
    path = folder / "problem.json"
    path.write_text(json.dumps(facts | {"input_tokens": 1024, "output_tokens": 256, "configs": configs}))
    return path


def test_the_search_speaks_the_protocol_and_picks_the_best(tmp_path):
    problem = write_problem(tmp_path, lambda tp, mode, load: [load])
    command = [sys.executable, SCRIPT, problem, "--referee", "--seed", "3"]
    with subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as search:
        while "pick" not in (message := json.loads(search.stdout.readline())):
            if "launch" in message:
                assert message["launch"].keys() == {"tensor-parallel-size", "mode"}
                running = message["launch"]["tensor-parallel-size"], message["launch"]["mode"]
                assert running in LOADS
                answer = {"started": running != (1, "a")}
            else:
                assert answer != {"started": False}
                assert type(message["probe"]) is int and message["probe"] in LOADS[running]
                names = "output_tok_per_s", "tpot_ms", "ttft_ms"
                answer = dict(zip(names, figures(*running, message["probe"]), strict=True))
            print(json.dumps(answer), file=search.stdin, flush=True)
        assert search.stdout.read() == ""
    assert search.returncode == 0
    assert message == {"pick": {"knobs": {"tensor-parallel-size": 2, "mode": "b"}, "concurrency": 96}}


def test_the_replay_charges_every_search_at_least_the_floor(tmp_path):
    write_problem(tmp_path, lambda tp, mode, load: [load, *figures(tp, mode, load)])
    command = [sys.executable, SCRIPT, tmp_path, "--seeds", "1"]
    header, row, _ = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert header.split()[-3:] == ["tpe_restart", "random_sweep", "tpe_sweep"]
    floor, guided, whole, good_picks, *baselines = map(float, row.split()[1:])
    assert floor == 2 * (90 + 30) / 60
    assert floor <= guided <= whole
    assert min(baselines) >= floor
    assert good_picks == 100


def test_a_whole_study_speaks_the_protocol_and_keeps_the_referees_clock(tmp_path):
    budget = "max-num-batched-tokens"
    configs = [{"knobs": {"tensor-parallel-size": tp, budget: tokens}} for tp in (1, 2) for tokens in (512, 2048, 8192)]
    facts = {"model_config": MODEL, "weights": "bfloat16", "gpu": "H100", "gpus": 4, "slo_tpot_ms": 20}
    facts |= {"input_tokens": 1024, "output_tokens": 256, "configs": configs, "baseline": configs[2]["knobs"]}
    (tmp_path / "problem.json").write_text(json.dumps(facts))
    command = [sys.executable, SCRIPT.with_name("study.py"), "problem.json", "--referee"]
    launched, running, seconds = {}, {}, {}
    with subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as study:
        while "verdict" not in (message := json.loads(study.stdout.readline())):
            number, answer = message["id"], {"seconds": 2, "failure": None}
            if "launch" in message:
                assert number not in launched and {"knobs": message["launch"]} in configs
                launched[number] = running[number] = message["launch"]
                answer["seconds"] = 100
            elif "set" in message:
                assert message["set"].keys() == {budget} and message["set"][budget] <= launched[number][budget]
                running[number] = launched[number] | message["set"]
            else:
                load = message["probe"]
                assert type(load) is int
                tpot_ms = 8 + load * (0.1 if running[number][budget] == 2048 else 0.2)
                answer |= {"seconds": 20, "output_tok_per_s": 980 * load / tpot_ms, "tpot_ms": tpot_ms, "ttft_ms": 90}
            seconds[number] = seconds.get(number, 0) + answer["seconds"]
            print(json.dumps(answer), file=study.stdin, flush=True)
    assert (message["verdict"], message["knobs"]) == ("better", configs[1]["knobs"])
    assert 114 <= message["concurrency"] <= 120
    assert running != launched, "some limit was changed live"
    assert max(seconds.values()) + 120 <= message["seconds"] <= sum(seconds.values())
