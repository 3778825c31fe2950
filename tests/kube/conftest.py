import pytest

from tests.kube.node import standin_nodes
from tests.kube.plane import control_plane
from tests.kube.team import IMAGE, Team, standin_image
from tests.podman import BASE, STANDIN, private_podman
from tests.standin.lab import Lab, until


@pytest.fixture(scope="session")
def plane():
    with control_plane() as plane:
        yield plane


@pytest.fixture(scope="session")
def nodes(plane):
    with private_podman() as podman, standin_nodes(plane, podman) as nodes:
        podman.standin(STANDIN, podman.base(BASE, changes=["ENV PATH=/usr/local/bin:/usr/bin"]))
        nodes.images[IMAGE] = standin_image(STANDIN, plane.folder / "site")
        yield nodes


@pytest.fixture
def teams(nodes, tmp_path):
    """Makes teams. Every test that uses it also shows that nothing of a study is left in their namespaces."""
    made = []

    def team():
        (folder := tmp_path / str(len(made))).mkdir()
        made.append(Team(nodes, Lab(folder)))
        return made[-1]

    (nodes.podman.shared / "events.jsonl").unlink(missing_ok=True)
    nodes.podman.script()
    yield team
    try:
        until(lambda: not any(each.leftovers() for each in made), 20)
    finally:
        for each in made:
            each.plane("DELETE", f"{each.path('jobs')}?propagationPolicy=Background")
        for log in nodes.folder.glob("*/*.log"):  # Shown if the test has failed.
            print(log.read_text()[-2000:])
            log.unlink()
        errors, nodes.errors = nodes.errors, []
        assert not errors, errors[0]


@pytest.fixture
def team(teams):
    return teams()
