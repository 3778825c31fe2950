import os

import pytest

from tests import samples
from tests.real.engines import HOME


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    return samples.study(tmp_path_factory.mktemp("study"), trials=2)


@pytest.fixture
def tools(monkeypatch):
    """The real helm and kubectl."""
    monkeypatch.setenv("PATH", f"{HOME}/kube/bin:{os.environ['PATH']}")
