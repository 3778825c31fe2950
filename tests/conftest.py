import gc
import signal

import pytest
from hypothesis import settings

from tests.podman import BASE, STANDIN, private_podman
from tests.standin.lab import Lab, until

settings.register_profile("seeded", derandomize=True, max_examples=50, deadline=None, database=None)
settings.load_profile("seeded")
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # Under nohup, which the commands that we start would inherit.
    signal.signal(signal.SIGHUP, lambda *_: None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Long tests go first, so that the workers end together. Tests of one group run on one worker."""
    items.sort(key=lambda item: not (item.get_closest_marker("real") or item.get_closest_marker("slow")))
    for item in items:
        if item.get_closest_marker("real"):  # Two real engines at once would slow each other down.
            item.add_marker(pytest.mark.xdist_group("real"))
        elif item.path.parent.name == "kube":  # They share a control plane.
            item.add_marker(pytest.mark.xdist_group("kube"))
        elif "image_store" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("podman"))


def pytest_collection_finish():
    """Or every full collection of garbage would walk through all that the tests import."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture
def lab(tmp_path):
    """Every test that uses it also shows that no engine process is left."""
    with Lab(tmp_path) as lab:
        yield lab


@pytest.fixture(scope="session")
def image_store():
    with private_podman() as podman:
        podman.standin(STANDIN, podman.base(BASE, changes=["ENV PATH=/usr/local/bin:/usr/bin"]))
        yield podman


@pytest.fixture
def podman(image_store, lab):
    """Has the stand-in's image. Every test that uses it also shows that no container is left."""
    lab.environment |= image_store.environment
    (lab.bin / "vllm").unlink()
    (image_store.shared / "events.jsonl").unlink(missing_ok=True)
    image_store.script()
    yield image_store
    try:
        until(lambda: not image_store.containers(), 30)
    finally:
        image_store.clear()
