"""A secret is taken out of a command wherever it is and however it is named, and nothing else is."""

import json
import re
import shlex
import subprocess

import pytest

from autotune import load
from autotune.errors import InputError
from autotune.export import FORMATS, export
from autotune.secrets import Vault, is_secret, is_secret_flag, redact, revealed, shell_line
from autotune.spec.command import flags_to_knobs
from autotune.spec.deployed.read import read_deployed
from autotune.spec.study import StudySpec
from autotune.study.prepare.request import Request

SECRET = "pLanted-7x"
NAMES = (
    "HUGGINGFACE_TOKEN_PROD HF_TOKEN2 HFTOKEN secretAccessKey sessionToken AccountKey X-Api-Key APIKey PGPASSWORD "
    "client_secret OPENAI_KEY_PROD id_token refresh-token redis_pass Pwd SLACK_WEBHOOK_URL ssl_keyfile_password"
)
# From the flags, variables and configurations of the three engines and of models.
OTHER_NAMES = (
    "classifier_from_token eos_token image_token num_key_value_heads num_experts_per_token pad_token_id pass_config "
    "max-num-batched-tokens long-prefill-token-threshold allow-credentials ssl-keyfile tokenizer hf-tokenizer "
    "speculative-token-map HF_TOKEN_PATH HF_HUB_DISABLE_IMPLICIT_TOKEN TOKENIZERS_PARALLELISM PWD KeyError"
)


@pytest.mark.parametrize("name", NAMES.split())
def test_a_secret_is_known_by_its_name_in_any_spelling(name):
    for value in json.dumps({"a": {name: SECRET}}), f"a=b;{name}={SECRET};c=d", f"https://h/p?{name}={SECRET}&a=b":
        assert Vault().keep("--config-of-x", [value]) == [value.replace(SECRET, "${AUTOTUNE_SECRET_1}")]
    assert Vault().keep(f"--x.{name}", [SECRET]) == ["${AUTOTUNE_SECRET_1}"]


@pytest.mark.parametrize("name", OTHER_NAMES.split())
def test_a_models_tokens_and_keys_are_no_secrets(name):
    value = json.dumps({name: ["no", "yes"]})
    assert not is_secret(name) and not is_secret_flag(name)
    assert Vault().keep("--hf-overrides", [value]) == [value] == [redact(value, {})]


VALUES = [
    f"redis://:{SECRET}@h:6379",
    f"postgresql://me:{SECRET}@x@h/db",
    f"https://{SECRET}@h/repo",
    f"https://h/c?sv=1&sig={SECRET}",
    f"Authorization: Basic {SECRET}",
    f"Authorization=Bearer%20{SECRET}",
    json.dumps({"headers": {"Authorization": f"Bearer {SECRET}"}}),
    json.dumps({"Authorization": f"Basic {SECRET}"}),
    json.dumps({"password": f'it\'s "a" {SECRET}'}),
    json.dumps({"password": f"$E{SECRET}"}),
    json.dumps({"password": f"${{x}}{SECRET}"}),
    json.dumps({"password": f"{SECRET}@h://a:b@c"}),
    json.dumps({"api_keys": ["other", SECRET]}, indent=1),
    json.dumps({"credentials": {"user": "me", "word": SECRET}}),
    json.dumps({"credentials": {"s3": {"id": "me", "word": SECRET}}}),
    json.dumps({"extra": json.dumps({"sessionToken": SECRET})}),
    json.dumps({"aws.secret.key": SECRET, "b": 1}),
    json.dumps({"Secret Access Key": SECRET}),
    f'{{"password" : "{SECRET}"}}',
    f"{{'password': '{SECRET}'}}",
    f"host=h password={SECRET} user=me",
]


@pytest.mark.parametrize("value", VALUES)
def test_a_value_is_kept_without_its_secret_and_gets_it_back_in_the_engine_and_in_a_shell(value):
    deployed = read_deployed(shlex.join(["vllm", "serve", "m", "--extra", value]), {})
    assert SECRET not in deployed.model_dump_json() + redact(value, {})
    ((_, kept),) = deployed.parsed.flags
    assert revealed(kept, deployed.private) == [value]
    script = ["/bin/sh", "-c", redact(f"printf %s {shell_line(kept)}", {})]
    assert subprocess.run(script, env=deployed.private, capture_output=True, text=True).stdout == value
    assert subprocess.run(script, env={}, capture_output=True).returncode


@pytest.mark.parametrize("flag", ["--api-key", "--api_keys", "--admin-api-key", "--hf-token", "--ssl-keyfile-password"])
def test_a_secret_flag_is_withheld_also_from_a_config_file(tmp_path, flag):
    (tmp_path / "c.yaml").write_text(f"{flag[2:]}: {SECRET}\nkv-transfer-config:\n  url: redis://u:{SECRET}@h\n")
    for given in f"{flag} {SECRET}", f"{flag}={SECRET}", f"--config {tmp_path}/c.yaml":
        spec = StudySpec(baseline=f"vllm serve m {given}")
        assert SECRET not in json.dumps([spec.stored(), Request.of(spec).own.knobs])
        assert flag.replace("_", "-") in [name.replace("_", "-") for name in spec.deployed.parsed.withheld]


@pytest.mark.parametrize("deep", ["[" * 3000 + "]" * 3000, '{"a":' * 3000 + "1" + "}" * 3000], ids=["lists", "objects"])
def test_deep_json_in_a_flag_is_refused(deep):
    for settings in {"baseline": f"vllm serve m --hf-overrides '{deep}'"}, {"set": [f"hf-overrides={deep}"]}:
        with pytest.raises(InputError, match="levels deep"):
            Request.of(StudySpec(model="m", **settings))
    with pytest.raises(InputError, match="levels deep"):
        flags_to_knobs([("--hf-overrides" + ".a" * 3000, ["1"])], {})
    assert flags_to_knobs([("--template", [text := json.dumps({"a": "[" * 3000})])], {}) == {"template": text}


def test_a_command_for_a_shell_reads_as_the_one_that_was_given():
    given = read_deployed(f"HF_TOKEN=hf-{SECRET} vllm serve m --extra {shlex.quote(VALUES[8])} --api-key k", {})
    text = given.parsed.for_a_shell()
    assert SECRET not in text and redact(text, {}) == text
    again = read_deployed(text, given.private | {"AUTOTUNE_SECRET_API_KEY": "k"})
    assert (again.parsed.flags, again.private) == (given.parsed.flags, given.private)
    assert set(again.parsed.withheld) == set(given.parsed.withheld)


DEPLOYMENT = """\
export HUGGINGFACE_TOKEN_PROD=planted-variable HF_TOKEN2=planted-numbered VLLM_STORE='AccountKey=planted-account;a=b'
vllm serve {model} --config engine.yaml --max-model-len 2048 --api-key planted-flag \\
  --served-model-name "https://me:$HUGGINGFACE_TOKEN_PROD@h/?sessionToken=planted-query"
"""
CONFIG = """\
max-num-seqs: 1
hf-token: planted-saved-flag
flavour:
  store: {secretAccessKey: planted-field, url: "redis://:planted-url@h"}
  classifier_from_token: ["no", "yes"]
"""


@pytest.mark.slow
def test_a_study_leaves_no_secret_in_its_folder_database_output_report_or_exports(lab):
    (lab.path / "serve.sh").write_text(DEPLOYMENT.format(model=lab.model))
    (lab.path / "engine.yaml").write_text(CONFIG)
    planted = re.findall(r"(?:AccountKey=)?planted-[\w-]+", DEPLOYMENT + CONFIG)
    given = [secret for secret in planted if secret != "planted-flag"]
    lab.engine("vllm", log=f"args: {given}")  # As engines do, it logs what it was given.
    study = lab.study(free=["max-num-seqs"], model=None, baseline="serve.sh", trials=2)
    commands = [
        ["plan", study, "--gpu-type", "H100"],
        ["run", study, "--slo", "ttft_p95=100ms,tpot_p95=20ms"],
        ["show", "study", "--json"],
        *(["report", "study", "--format", form] for form in ("html", "markdown", "csv")),
    ]
    said = [done.stdout + done.stderr for done in (lab.autotune(*command) for command in commands)]
    result = load(lab.path / "runs/study")
    said += [export(result, result.winner, form) for form in FORMATS if form != "patch"]
    stored = {file.name: file.read_bytes() for file in lab.path.glob("runs/**/*") if file.is_file()}
    assert {"optuna.db", "study.json", "0001.log"} <= stored.keys()
    assert not [name for name, data in stored.items() if b"planted" in data]
    assert not [text for text in said if "planted" in text]
    assert lab.events() and all(secret in json.dumps(start) for start in lab.events() for secret in given)
    assert '"classifier_from_token":["no","yes"]' in result.winner.flags["flavour"]
