"""Our commands and requests against the engines' own parsers, configuration classes and request models."""

import json
import os
import random
import subprocess
import tempfile
from pathlib import Path

import pytest

from autotune.engines import ENGINES
from autotune.engines.help import complaint, read_help
from autotune.engines.launch import render
from autotune.engines.locate import find
from autotune.measure.prober import Prober
from autotune.measure.server import Order, Server
from autotune.measure.window import Plan
from autotune.sizing.hub import download, locate
from tests.engines.sampling import sampled_flags
from tests.measure.test_client import WORKLOAD
from tests.real.engines import HOME, MODEL, QUIET

pytestmark = pytest.mark.real
INSIDE = Path(__file__).with_name("inside.py")
ENVIRONMENT = os.environ | QUIET | {"HF_HUB_OFFLINE": "1", "AUTOTUNE_HOME": str(HOME)}


@pytest.mark.parametrize("engine", ENGINES.values(), ids=ENGINES)
def test_sampled_commands_pass_the_real_parser(engine):
    folder, sampled = download(locate(MODEL)), list(sampled_flags(engine, random.Random(0), 60))
    asked = {
        "commands": [
            engine.argv(engine.name, folder, flags | engine.tuning_flags, "127.0.0.1", 1) for flags in sampled
        ],
        "request": engine.request("m", [1, 2], 3)[1],
    }
    environment = HOME / ("vllm" if engine.name == "vllm" else "parsers")
    command = [environment / "bin/python", INSIDE, engine.name]
    done = subprocess.run(command, input=json.dumps(asked), env=ENVIRONMENT, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr[-3000:]
    answer = json.loads(done.stdout.splitlines()[-1])

    known = read_help(answer["help"]) or find(engine, str(environment), ENVIRONMENT).flags
    for flags, parsed in zip(sampled, answer["parsed"], strict=True):
        for name, value in flags.items():
            assert complaint(known, name, value) is None
            assert parsed[name.replace("-", "_")] == (json.loads(value) if name == "speculative-config" else value)
    if engine.name == "lmdeploy":
        assert {parsed["config"] for parsed in answer["parsed"]} == {"TurbomindEngineConfig", "PytorchEngineConfig"}


def test_lmdeploys_real_http_layer_serves_our_requests(tmp_path):
    engine, executable = ENGINES["lmdeploy"], tmp_path / "lmdeploy"
    executable.write_text(f'#!/bin/sh\nexec "{HOME}/parsers/bin/python" "{INSIDE}" "$@"\n')
    executable.chmod(0o755)
    installed = find(engine, str(HOME / "parsers"), ENVIRONMENT).installed
    installed = type(installed)(str(executable), installed.version, True, installed.environment)
    flags = {"session-len": 512, "model-name": MODEL} | engine.tuning_flags
    with tempfile.TemporaryFile() as log:
        launch = render(engine.name, flags, download(locate(MODEL)), None, installed)
        server = Server(Order(launch, installed, ENVIRONMENT, 120), log)
        try:
            endpoint, _ = server.wait_until_ready()
            probe = Prober(endpoint, WORKLOAD).probe(Plan(2, requests=6))
            scored = engine.log_likelihood(endpoint.post, endpoint.model, [5, 6, 7, 8, 9], 2)
        finally:
            server.stop()
            print(server.new_log(whole=True)[-4000:])
    assert (probe.errors, probe.requests_ok, probe.output_tokens) == ({}, 6, 72)
    assert probe.telemetry.prompt_tokens is not None
    assert scored == pytest.approx(-6)
