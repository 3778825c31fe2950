import os
import signal

import pytest
from hypothesis import settings

from tests.standin.lab import Lab, until

settings.register_profile("seeded", derandomize=True, max_examples=50, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def lab(tmp_path):
    """Every test that uses it also shows that no engine process is left."""
    lab = Lab(tmp_path)
    yield lab
    try:
        until(lambda: not lab.survivors(), 30)
    finally:
        for pid in lab.survivors():
            os.kill(pid, signal.SIGKILL)
