"""Limits, durations, commands and secrets."""

import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.secrets import is_secret, redact
from autotune.spec.command import flags_to_knobs, knobs_to_argv, parse_command
from autotune.spec.limits import format_limits, parse_limits, parse_seconds


@pytest.mark.parametrize(("text", "seconds"), [("1h30m", 5400), ("90 S", 90), ("500ms", 0.5), ("2 hours", 7200)])
def test_durations(text, seconds):
    assert parse_seconds(text, "budget") == seconds


def test_limits_read_back_as_they_are_written():
    text = format_limits(parse_limits("TTFT_p99.9 <= 2s; user_tok_per_s_p5>=20, e2e-p50=1m"))
    assert text == "ttft_p99.9=2000ms,user_tok_per_s_p95=20,e2e_p50=60000ms"
    assert format_limits(parse_limits(text)) == text


@given(st.text(st.characters(exclude_categories=["C"]), min_size=1).map("x{}".format))
def test_any_value_survives_a_command(value):
    knobs = {"name": value, "on": True, "off": False, "several": ["a", "b"], "count": -1}
    command = parse_command(shlex.join(["vllm", "serve", "m", *knobs_to_argv(knobs)]))
    assert flags_to_knobs(command.flags, {}) == knobs


def test_a_command_loses_its_secrets():
    command = parse_command("HF_TOKEN=abc NCCL_A='b c' vllm serve m \\\r\n  --api-key=k1 -tp 2")
    assert str(command) == "NCCL_A='b c' HF_TOKEN= vllm serve m -tp 2 --api-key"
    assert parse_command(str(command)) == command


def test_secrets_are_masked_and_token_counts_are_not_secrets():
    text = "postgresql://u:p@ss@h/db {'api_key': ['abc']} Bearer xyz from-the-environment max_tokens=5"
    masked = "postgresql://u:***@h/db {'api_key': ['***']} Bearer *** *** max_tokens=5"
    assert redact(text, {"MY_TOKEN": "from-the-environment"}) == masked
    assert not any(map(is_secret, ["max-num-batched-tokens", "max-prefill-token-num", "tokenizer", "VLLM_HOST_IP"]))


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("{'api_key': ['a', 'b'], 'port': 1}", "{'api_key': ['***', '***'], 'port': 1}"),
        ("serve --api-key one two --port 1", "serve --api-key *** --port 1"),
        ('{"db": {"pass": "a b"}, "eos_token": "</s>"}', '{"db": {"pass": "***"}, "eos_token": "</s>"}'),
        ("MYSQL_PWD=a SENTRY_DSN=https://k@h PWD=/srv", "MYSQL_PWD=*** SENTRY_DSN=*** PWD=/srv"),
        ("password: abc", "password: ***"),
        ("The --api-key is not used. Bad token: x. hf_token=None --max-num-batched-token=8", None),
    ],
)
def test_every_secret_of_a_line_is_masked_and_nothing_else(text, masked):
    assert redact(text, {}) == (masked or text)
