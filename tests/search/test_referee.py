"""benchmarks/study.py, as an outside referee sees it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "study.py"
MODEL = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
MODEL |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}


@pytest.mark.slow
def test_a_whole_study_speaks_the_protocol_and_keeps_the_referees_clock(tmp_path):
    budget = "max-num-batched-tokens"
    configs = [{"knobs": {"tensor-parallel-size": tp, budget: tokens}} for tp in (1, 2) for tokens in (512, 2048, 8192)]
    facts = {"model_config": MODEL, "weights": "bfloat16", "gpu": "H100", "gpus": 4, "slo_tpot_ms": 20}
    facts |= {"input_tokens": 1024, "output_tokens": 256, "configs": configs, "baseline": configs[2]["knobs"]}
    (tmp_path / "problem.json").write_text(json.dumps(facts))
    command = [sys.executable, SCRIPT, "problem.json", "--referee"]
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
