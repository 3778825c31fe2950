import pytest

from autotune.engines import ENGINES
from autotune.engines.locate import find
from autotune.errors import AutotuneError


@pytest.mark.parametrize(
    ("last_words", "remedy"),
    [("RuntimeError: Failed to infer device type", "install a CPU build"), ("ImportError: libz.", "libz. Mend")],
)
def test_an_engine_that_cannot_show_its_help_says_why(lab, last_words, remedy):
    (lab.bin / "vllm").write_text(f"#!/bin/sh\necho '{last_words}' >&2; exit 1\n")
    with pytest.raises(AutotuneError, match=remedy):
        find(ENGINES["vllm"], None, lab.environment)
