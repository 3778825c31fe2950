"""Where things are in a pod, and the few words that it shares with the client."""

import os
from pathlib import Path

WORK = Path("/autotune")
# The run's Secret, and the claim that outlasts the head where the cluster has one.
GIVEN, CLAIM = Path("/autotune-given"), Path("/autotune-claim")
PROGRAM = ("python3", "-I", f"{GIVEN}/autotune.zip")
# A link to the claim, or else a folder. In it are the user's files, the study, and how that ended.
STATE = WORK / "state"
INPUTS, STUDIES, RECEIVED, ENDING = STATE / "inputs", STATE / "studies", STATE / "received", STATE / "ending.json"
PROGRESS, INTERRUPT = WORK / "progress.log", WORK / "interrupt"
# The status of a pod that was told to stop, and what precedes the message of one that cannot go on.
STOPPED, REFUSAL = 143, "autotune cannot go on: "


def make_state() -> None:
    """A new volume belongs to root, so a pod of another user may be unable to use it."""
    if os.access(CLAIM, os.W_OK):
        STATE.symlink_to(CLAIM)
    else:
        STATE.mkdir()
