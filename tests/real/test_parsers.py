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
from autotune.engines.install import COMMUNITY_VERSION
from autotune.engines.launch import render
from autotune.engines.locate import find
from autotune.measure.client.prober import Prober
from autotune.measure.client.window import Plan
from autotune.measure.runtime.server import Order, Server
from autotune.records import Installed
from autotune.sizing.hub import download, locate
from autotune.spec.client_request import SETTINGS, Chat, ClientRequest, Texts
from autotune.spec.workload import Message, Picture
from tests.engines.sampling import DRAFTS, sampled, setting
from tests.measure.test_client import WORKLOAD
from tests.real.engines import HOME, MODEL, QUIET
from tests.standin.lab import CONFIG, write_model

pytestmark = pytest.mark.real
INSIDE = Path(__file__).with_name("inside.py")
ENVIRONMENT = os.environ | QUIET | {"HF_HUB_OFFLINE": "1", "AUTOTUNE_HOME": str(HOME)}


ARCHITECTURES = {"llama": "Llama", "qwen3_moe": "Qwen3Moe", "deepseek_v3": "DeepseekV3"}
# An engine, its release, its environment, and a folder that holds another release of it without its kernels.
RELEASES = [
    ("vllm", ENGINES["vllm"].version, "vllm", "vllm-current"),
    ("vllm", COMMUNITY_VERSION, "vllm", None),
    ("lmdeploy", ENGINES["lmdeploy"].version, "parsers", None),
    ("sglang", ENGINES["sglang"].version, "parsers", None),
]
SAMPLING = dict.fromkeys(SETTINGS, 1) | {"logit_bias": {"5": 1}, "response_format": {"type": "json_object"}}
CALL = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
MESSAGES = (
    Message("user", (Picture("data:image/png;base64,AAAA"), "What is it?")),
    Message("assistant", (), {"tool_calls": [CALL]}),
    Message("tool", ("A dot.",), {"tool_call_id": "a"}),
)
REQUESTS = [
    ClientRequest([1, 2], 3),
    ClientRequest([1, 2], 3, "adapter", SAMPLING, is_continued=True),
    ClientRequest(Chat(MESSAGES, ({"type": "function", "function": {"name": "look"}},)), 3, None, SAMPLING),
    ClientRequest(Texts(("a", "b")), 2),
    ClientRequest(Texts(("a", "b"), "query"), 2),
]


def model_folder(path, config):
    family = config["model_type"]
    return str(write_model(path, **{"architectures": [f"{ARCHITECTURES[family]}ForCausalLM"], **config}))


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("name", "version", "environment", "overlay"), RELEASES)
def test_sampled_commands_pass_the_real_parser(name, version, environment, overlay, tmp_path):
    engine = ENGINES[name]
    drafts = {model_folder(tmp_path / draft, config): config for draft, config in DRAFTS.items()}
    drawn, commands, cards = [], [], []
    for number, (changes, card, flags) in enumerate(sampled(engine, random.Random(0), 60, version, drafts)):
        folder = model_folder(tmp_path / str(number), CONFIG | changes)
        launch = render(name, flags | engine.tuning_flags, folder, None, Installed(name, version))
        drawn.append(flags)
        cards.append(card.model_dump())
        commands.append(launch.argv(name))
    requests = [engine.request("m", each) for each in REQUESTS if engine.pools or not isinstance(each.prompt, Texts)]
    asked = {"commands": commands, "cards": cards, "requests": requests}
    variables = ENVIRONMENT | ({"PYTHONPATH": str(HOME / overlay), "VLLM_TARGET_DEVICE": "cpu"} if overlay else {})
    command = [HOME / environment / "bin/python", INSIDE, name]
    done = subprocess.run(command, input=json.dumps(asked), env=variables, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr[-3000:]
    answer = json.loads(done.stdout.splitlines()[-1])

    known = read_help(answer["help"]) or find(engine, str(HOME / environment), ENVIRONMENT).flags
    for flags, parsed in zip(drawn, answer["parsed"], strict=True):
        for knob, value in flags.items():
            assert complaint(known, knob, value) is None
            flag, _, field = knob.replace("-", "_").partition(".")
            read = parsed[flag][field] if field else parsed[flag]
            assert read == (json.loads(value) if knob == "speculative-config" else value)
    assert any(engine.shape(flags, setting(engine)).speculative for flags in drawn)
    if name == "lmdeploy":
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
