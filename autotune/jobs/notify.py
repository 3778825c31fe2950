"""Tells people of a night: through a webhook, and through a command of their own."""

import html
import os
import signal
import subprocess
import time
from pathlib import Path

import msgspec
import requests
import structlog

from autotune.spec.nightly import Notify
from autotune.store.history import Night

_PAUSES_S = (0, 1, 5)  # Before each attempt at the webhook.
_WEBHOOK_TIMEOUT_S, _COMMAND_TIMEOUT_S = 10, 60
_STDERR = 2
log = structlog.get_logger()


def notify(night: Night, how: Notify, folder: Path) -> list[str]:
    """Returns why each notification that failed did so. The command runs in `folder`."""
    text = f"autotune, job {night.job}: {night.status.replace('_', ' ')}. " + "\n".join(night.facts)
    failures = []
    if how.webhook and (why := _post(how.webhook.get_secret_value(), text)):
        failures.append(f"The webhook was not told: {why}. Check its URL, and that this machine can reach it.")
    if how.command and (why := _run(how.command, msgspec.to_builtins(night) | {"text": text}, folder)):
        failures.append(f"The notify command failed: {why}. Try it by hand in {folder}.")
    for failure in failures:
        log.warning(failure)
    return failures


def _post(url: str, text: str) -> str | None:
    """The URL is a secret, and both an error's text and an answer's may quote it, so neither is passed on."""
    body = {"text": html.escape(text, quote=False)}  # Slack reads <...> as a link or a mention.
    for pause_s in _PAUSES_S:
        time.sleep(pause_s)
        try:
            with requests.post(url, json=body, timeout=_WEBHOOK_TIMEOUT_S, allow_redirects=False, stream=True) as sent:
                status = sent.status_code
        except (OSError, ValueError) as error:
            why = f"it gave no answer ({type(error).__name__})"
            continue
        why = f"it answered with status {status}"
        if status != 429 and status < 500:
            return None if status < 300 else why
    return why


def _run(command: str, facts: object, folder: Path) -> str | None:
    """The night goes to its standard input, so that no text of an engine's log ever reaches the shell."""
    try:
        hook = subprocess.Popen(command, shell=True, cwd=folder, stdin=subprocess.PIPE, stdout=_STDERR, process_group=0)
    except (OSError, ValueError) as error:
        return str(error)
    with hook:
        try:
            hook.communicate(msgspec.json.encode(facts) + b"\n", _COMMAND_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            return f"it did not end in {_COMMAND_TIMEOUT_S} s, and was stopped"
        finally:
            if hook.poll() is None:
                os.killpg(hook.pid, signal.SIGKILL)
    return f"it exited with {hook.returncode}" if hook.returncode else None
