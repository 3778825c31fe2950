"""The user's own helm and kubectl, which render without a cluster."""

import os
import subprocess

from autotune.errors import InputError

_TIMEOUT_S = 120


def output_of(*argv: str, text: str = "") -> str:
    try:
        done = subprocess.run(
            argv,
            input=text,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_TIMEOUT_S,
            env=os.environ | {"KUBECONFIG": os.devnull},
        )
    except FileNotFoundError:
        raise InputError(f"It takes {argv[0]} to render, which is not on the PATH. Install it.") from None
    except subprocess.TimeoutExpired:
        raise InputError(f"`{argv[0]} {argv[1]}` took over {_TIMEOUT_S} s. Try it by hand.") from None
    if done.returncode:
        raise InputError(f"`{argv[0]} {argv[1]}` failed: {' '.join(done.stderr.split()):.600} Mend that first.")
    return done.stdout
