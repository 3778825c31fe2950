"""An export runs where, and with what, the study measured."""

import json

import pytest
import yaml

from autotune.engines import ENGINES
from autotune.engines.locate import find
from autotune.export import export
from tests import samples
from tests.export.test_export import made, records, run

PATHS = {"CUDA_HOME": "/opt/cuda 13", "VLLM_TUNED_CONFIG_FOLDER": "/srv/tuned"}


def pod(study):
    return next(yaml.safe_load_all(export(*study, "k8s")))["spec"]["template"]["spec"]


@pytest.mark.parametrize(("version", "tag"), [("0.18.0", "v0.18.0-cu12.8"), ("0.6.4", "v0.6.4-cu12")])
def test_lmdeploys_image_tag_names_its_cuda(tmp_path, version, tag):
    assert pod(made(tmp_path, engine="lmdeploy", version=version))["containers"][0]["image"].endswith(f":{tag}")


def test_a_pod_outlasts_a_cold_compile_and_keeps_what_it_compiled(tmp_path):
    spec = pod(made(tmp_path, model="/models/warm"))
    (container,) = spec["containers"]
    assert container["startupProbe"]["failureThreshold"] * container["startupProbe"]["periodSeconds"] > 20 * 60
    assert {"name": "cache", "mountPath": "/root/.cache"} in container["volumeMounts"]
    assert {"name": "cache", "emptyDir": {}} in spec["volumes"]


def test_a_pod_names_the_gpu_model_and_asks_for_cores_and_memory(tmp_path):
    study = made(tmp_path, gpus=4)
    samples.amend(study[0], device="NVIDIA H100 80GB HBM3")
    spec = pod(study)
    terms = spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
    assert [term["matchExpressions"] for term in terms] == [
        [{"key": "nvidia.com/gpu.product", "operator": "In", "values": ["NVIDIA-H100-80GB-HBM3"]}],
        [{"key": "nvidia.com/gpu.product", "operator": "DoesNotExist"}],
    ]
    assert spec["containers"][0]["resources"]["requests"] == {"cpu": 6, "memory": "24Gi"}


@pytest.mark.parametrize(
    ("names", "gpus", "groups"),
    [(["4", "6", "5", "7"], 2, ["4,6", "5,7"]), (["3"], 1, ["3"]), (["MIG-ab-12"], 1, ["MIG-ab-12"])],
)
def test_every_format_takes_the_gpus_that_were_measured(tmp_path, names, gpus, groups):
    study = made(tmp_path, replicas=len(groups), gpus=gpus)
    samples.amend(study[0], gpu_names=[names])
    # Without nginx, which would keep the script running.
    run(tmp_path, ["bash", "-c", export(*study, "shell").replace("command -v nginx", "false")])
    assert sorted(each["env"]["CUDA_VISIBLE_DEVICES"] for each in records(tmp_path)) == groups
    for format in "docker", "systemd", "yaml":
        assert all(group in export(*study, format).partition("replica.")[2] for group in groups)
    assert [",".join(map(str, each["gpus"])) for each in json.loads(export(*study, "json"))["instances"]] == groups
    services = yaml.safe_load(export(*study, "compose"))["services"].values()
    devices = [each["deploy"]["resources"]["reservations"]["devices"][0] for each in services if "deploy" in each]
    assert [",".join(each["device_ids"]) for each in devices] == groups


def test_the_hosts_settings_are_kept_and_what_only_describes_its_image_is_not(lab):
    built = {"TORCH_CUDA_ARCH_LIST": "7.5 9.0", "NCCL_VERSION": "2.28.3-1", "PYTORCH_BUILD_NUMBER": "0"}
    secret = {"VLLM_CACHE_URL": "redis://ann:hunter2@cache/0"}
    steering = {"NCCL_P2P_DISABLE": "1", "VLLM_FLASH_ATTN_VERSION": "2"}
    installed = find(ENGINES["vllm"], None, lab.environment | built | secret | steering | PATHS).installed
    assert steering.items() <= installed.environment.items() and PATHS.items() <= installed.host_paths.items()
    assert not (built | secret).keys() & (installed.environment | installed.host_paths).keys()


def test_the_hosts_paths_go_into_exports_for_a_host_and_are_named_in_the_others(tmp_path):
    study = made(tmp_path, host_paths=PATHS)
    run(tmp_path, ["bash", "-c", export(*study, "shell")])
    assert PATHS.items() <= records(tmp_path)[0]["env"].items()
    for format in "systemd", "yaml", "json":
        assert all(path in export(*study, format) for path in PATHS.values())
    for format in "docker", "compose", "k8s":
        text = export(*study, format)
        assert "left out of a container: CUDA_HOME, VLLM_TUNED_CONFIG_FOLDER" in text and "/srv/tuned" not in text
