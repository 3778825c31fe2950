"""Our commands and requests against the engines' own parsers, configuration classes and request models."""

import json
import os
import random
import re
import subprocess
import tempfile
from functools import cache, partial
from pathlib import Path

import pytest

from autotune.engines import ENGINES
from autotune.engines.help import complaint, read_help
from autotune.engines.install import COMMUNITY_VERSION
from autotune.engines.isolation import isolated_flags
from autotune.engines.launch import render
from autotune.engines.locate import find, settings_of
from autotune.measure.client.prober import Prober
from autotune.measure.client.window import Plan
from autotune.measure.runtime.server import Order, Server, launch_environment
from autotune.records import Installed
from autotune.sizing.cards import card_of_type
from autotune.sizing.hub import download, locate
from autotune.spec.client_request import SETTINGS, Chat, ClientRequest, Texts
from autotune.spec.workload import Message, Picture
from tests.engines.sampling import DRAFTS, first_waves, sampled, setting
from tests.measure.test_client import WORKLOAD
from tests.real.engines import HOME, MODEL, QUIET
from tests.standin.lab import CONFIG, write_model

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
# A new release's flag with one of these words must be left out of trials, or be read and listed here.
SOUNDS_OUTWARD = re.compile(
    r"(^|-)(urls?|endpoints?|addr|address|port|ssl|proxy|dump|traces?|events|socket|dir|folder)$|ssl"
)
# Each passes its engine's parser, and fails a later check.
WRONG = {
    "vllm": {"attention-backend": "FLASHMLA"},
    "lmdeploy": {"ep": 8},
    "sglang": {"env:SGL_FORCE_SHUTDOWN": "1"},
}
STAY_INSIDE = {"download-dir", "port", "disable-access-log-for-endpoints", "disable-ssl-refresh"}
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


def validated(name, version, environment, overlay, folder, draw):
    """Takes what `draw` gives through the engine in one process, each under the variables of its real launch."""
    engine, inherited = ENGINES[name], ENVIRONMENT | ({"PYTHONPATH": str(HOME / overlay)} if overlay else {})
    inherited |= {"VLLM_TARGET_DEVICE": "cpu"}  # For the process in which vLLM looks a model's class over.
    installed = Installed(name, version, environment=settings_of(engine, {}))
    drawn = list(draw({model_folder(folder / draft, config): config for draft, config in DRAFTS.items()}))
    model = cache(lambda changes: model_folder(Path(tempfile.mkdtemp(dir=folder)), CONFIG | json.loads(changes)))
    launches = []
    for changes, card, flags in [*drawn, ({}, card_of_type("L40S"), WRONG[name])]:
        launch = render(name, flags | engine.tuning_flags, model(json.dumps(changes)), None, installed)
        variables = launch_environment(Order(launch, installed, {}, 0))
        launches.append({"argv": launch.argv(name), "environment": variables, "card": card.model_dump()})
    requests = [engine.request("m", each) for each in REQUESTS if engine.pools or not isinstance(each.prompt, Texts)]
    command, asked = [HOME / environment / "bin/python", INSIDE, name], {"launches": launches, "requests": requests}
    done = subprocess.run(command, input=json.dumps(asked), env=inherited, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr[-3000:]
    answer = json.loads(done.stdout.splitlines()[-1])
    assert "error" in answer["results"].pop(), "the checks can fail"
    refused = {
        result["error"]: (changes.get("model_type"), card.name, flags)
        for (changes, card, flags), result in zip(drawn, answer["results"], strict=True)
        if "error" in result
    }
    assert not refused, "\n".join([done.stderr[-3000:], *map(str, refused.items())])

    known = read_help(answer["help"]) or find(engine, str(HOME / environment), ENVIRONMENT).flags
    for (*_, flags), result in zip(drawn, answer["results"], strict=True):
        for knob, value in flags.items():
            assert complaint(known, knob, value) is None
            flag, _, field = knob.replace("-", "_").partition(".")
            read = result["parsed"][flag][field] if field else result["parsed"][flag]
            assert read == (json.loads(value) if knob == "speculative-config" else value)
    return [flags for *_, flags in drawn], [result["parsed"] for result in answer["results"]], known


@pytest.mark.real
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("name", "version", "environment", "overlay"), RELEASES)
def test_sampled_commands_pass_the_real_parser(name, version, environment, overlay, tmp_path):
    engine, rng = ENGINES[name], random.Random(0)

    def draw(drafts):
        return [*sampled(engine, rng, 30, version, drafts), *rng.sample(list(first_waves(engine, version, drafts)), 30)]

    drawn, parsed, known = validated(name, version, environment, overlay, tmp_path, draw)
    assert any(engine.shape(flags, setting(engine)).speculative for flags in drawn)
    assert engine.queue_limit(version, 1, 1).keys() <= known.keys()
    if name == "lmdeploy":
        assert {each["config"] for each in parsed} == {"TurbomindEngineConfig", "PytorchEngineConfig"}
    suspect = {flag: "x" for flag in known if SOUNDS_OUTWARD.search(flag) and not flag.startswith("no-")}
    assert isolated_flags(engine, suspect).keys() <= STAY_INSIDE


@pytest.mark.verify
@pytest.mark.timeout(2400)
@pytest.mark.parametrize(("name", "version", "environment", "overlay"), [RELEASES[0], *RELEASES[2:]])
def test_every_candidate_of_the_first_waves_passes_its_engines_checks(name, version, environment, overlay, tmp_path):
    draw = partial(first_waves, ENGINES[name], version)
    drawn, *_ = validated(name, version, environment, overlay, tmp_path, draw)
    print(f"{name} {version} took {len(drawn)} candidates.")
    assert len(drawn) > 300


@pytest.mark.real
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
