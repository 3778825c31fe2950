import pytest

from autotune.errors import InputError
from tests.export.test_apply import TODAY
from tests.kube.formats.files import HUGGING_FACE, applied, is_winner, read, saved
from tests.spec.deployments import ALL

pytestmark = [pytest.mark.real, pytest.mark.usefixtures("tools")]
BASE = {"base/kustomization.yaml": "resources: [chat.yaml]\n", "base/chat.yaml": ALL["k8s-block"]}
PATCH = """\
apiVersion: apps/v1
kind: Deployment
metadata: {name: chat}
spec:
  replicas: 4
  template:
    spec:
      containers:
        - name: engine
          args: [org/model, --tensor-parallel-size, "2", --max-num-seqs, "64"]
          resources: {limits: {nvidia.com/gpu: 2}, requests: {nvidia.com/gpu: 2}}
"""
OVERLAY = "# Production.\nresources:\n  - ../base\nnamePrefix: prod-\nnamespace: serving\n"
# The files of each, and the one that takes the change.
FOLDERS = {
    "a bare overlay": ({"prod/kustomization.yaml": OVERLAY}, "prod/kustomization.yaml"),
    "its own replicas": (
        {"prod/kustomization.yaml": OVERLAY + "replicas: [{name: chat, count: 4}]\n"},
        "prod/kustomization.yaml",
    ),
    "its own patch": (
        {"prod/kustomization.yaml": OVERLAY + "patches:\n- path: chat.yaml\n", "prod/chat.yaml": PATCH},
        "prod/chat.yaml",
    ),
    "kserve": ({"prod/kustomization.yaml": OVERLAY, "base/chat.yaml": HUGGING_FACE}, "prod/kustomization.yaml"),
}


@pytest.mark.parametrize("name", FOLDERS)
def test_an_overlay_takes_the_winner_and_its_base_stays(result, tmp_path, name):
    own, changed = FOLDERS[name]
    saved(tmp_path, files := BASE | own)
    found = read(tmp_path / "prod")
    assert (found.kind, found.model, found.gpus, found.replicas) == ("kustomize", "org/model", 2, 4)
    assert found.flags.items() >= TODAY.items()
    after = applied(result, tmp_path / "prod", variables={"VLLM_MODE": "1"})
    assert is_winner(after) and after.environment["VLLM_MODE"] == "1"
    assert [each for each, text in files.items() if (tmp_path / each).read_text() != text] == [changed]
    assert (tmp_path / changed).read_text().count("autotune apply") <= 1


def test_what_kubectl_cannot_render_is_refused_in_its_words(tmp_path):
    saved(tmp_path, {"kustomization.yaml": "resources: [missing.yaml]"})
    with pytest.raises(InputError, match=r"`kubectl kustomize` failed: .*missing\.yaml"):
        read(tmp_path)
