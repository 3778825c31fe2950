import re
import shlex
import shutil
from dataclasses import replace

import pytest
import yaml

from autotune.engines import ENGINES
from autotune.export import export
from tests import samples
from tests.export.test_export import ENVIRONMENT, FLAGS, made, odd, records, run, tool


def inside(result, deployment):
    engine = ENGINES[deployment.engine]
    return engine.argv(engine.name, result.model, deployment.flags, "0.0.0.0", engine.default_port)


@pytest.mark.parametrize(
    ("version", "gpus", "image", "note"),
    [
        ("0.33.0", 1, "vllm/vllm-openai:v0.33.0", ""),
        ("0.6.6.post1+cu118", 1, "vllm/vllm-openai:v0.6.6.post1", "another CUDA"),
        ("0.32.0+cpu", 0, "localhost/vllm:0.32.0-cpu", "No image is known"),
        ("0.34.0.dev5+gabc", 1, "localhost/vllm:0.34.0.dev5-gabc", "No image is known"),
    ],
)
def test_the_image_follows_the_version(tmp_path, version, gpus, image, note):
    study = made(tmp_path, version=version, gpus=gpus)
    for format in ("docker", "compose", "k8s"):
        text = export(*study, format)
        assert image in text and note in text
        assert bool(re.search("--gpus|nvidia", text)) == bool(gpus)
        assert "mine:1" in (chosen := export(*study, format, image="mine:1")) and image not in chosen


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("format", ["docker", "compose", "k8s"])
def test_containers_hold_no_private_path(tmp_path, format, engine):
    text = export(*made(tmp_path, engine=engine, model="/home/ann/Tuned-7B", on_path=False), format)
    assert "/home/ann" not in text and str(tmp_path) not in text and "HF_TOKEN" not in text
    assert re.search(rf"--{ENGINES[engine].served_name_flag}\s+(- )?Tuned-7B", text)
    assert "MODEL_DIR" in text or "claimName" in text


@pytest.mark.parametrize("replicas", [1, 2])
def test_docker_gets_the_words_unchanged(tmp_path, replicas):
    result, deployment = odd(tmp_path, replicas=replicas)
    run(tmp_path, ["bash", "-c", export(result, deployment, "docker", port=9000)])
    calls = [each["argv"] for each in records(tmp_path)]
    engines = [argv for argv in calls if "--gpus" in argv]
    assert [argv[argv.index("--gpus") + 1] for argv in engines] == ['"device=0,1"', '"device=2,3"'][:replicas]
    assert sum("127.0.0.1:9000:8000" in argv for argv in calls) == 1
    for argv in engines:
        executable, image, *arguments = argv[argv.index("--entrypoint") + 1 :]
        assert [executable, *arguments] == inside(result, deployment) and image == "vllm/vllm-openai:v0.33.0"
        assert {f"{name}={value}" for name, value in ENVIRONMENT.items()} <= set(argv)
        assert shlex.split(argv[argv.index("--health-cmd") + 1])[:2] == ["python3", "-c"]


@pytest.mark.slow
@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("local", [False, True])
def test_compose_reads_it(tmp_path, replicas, local):
    result, deployment = odd(tmp_path, replicas=replicas)
    samples.amend(result, spec={"model": "/models/mine" if local else result.model})
    deployment = result.deployment(result.trials[0])
    (tmp_path / "compose.yaml").write_text(export(result, deployment, "compose"))
    compose = [found] if (found := shutil.which("docker-compose")) else [tool("docker"), "compose"]
    done = run(tmp_path, [*compose, "config"], MODEL_DIR="/srv/my model")
    # It prints a Compose file, in which a literal $ is doubled again.
    services = yaml.safe_load(done.stdout.replace("$$", "$"))["services"]
    service = services[max(services)]
    assert len(services) == (1 if replicas == 1 else 3) and "variable is not set" not in done.stderr
    assert ENVIRONMENT.items() <= service["environment"].items()
    assert service["deploy"]["resources"]["reservations"]["devices"][0]["device_ids"][-1] == str(2 * replicas - 1)
    if local:
        assert service["command"][1] == "/model" and "/srv/my model" in str(service["volumes"])
    else:
        assert service["entrypoint"] + service["command"] == inside(result, deployment)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["org/model", "/models/7B (new)"])
def test_kubernetes_schema_accepts_it(tmp_path, model):
    import kubernetes_validate

    documents = yaml.safe_load_all(export(*made(tmp_path, replicas=4, model=model, flags=FLAGS), "k8s"))
    assert [kubernetes_validate.validate(document, "1.33", strict=True) for document in documents] == ["1.33"] * 2


def test_kubernetes_expands_nothing_and_waits_for_the_start(tmp_path):
    def expanded(text):
        return re.sub(r"\$\$|\$\(\w+\)", lambda match: "$" if match[0] == "$$" else "expanded", text)

    result, deployment = odd(tmp_path, replicas=4)
    pods, service = yaml.safe_load_all(export(result, replace(deployment, startup_s=400), "k8s"))
    (container,) = pods["spec"]["template"]["spec"]["containers"]
    assert list(map(expanded, container["command"] + container["args"])) == inside(result, deployment)
    assert {each["name"]: expanded(each["value"]) for each in container["env"] if "value" in each} == ENVIRONMENT
    assert container["startupProbe"]["failureThreshold"] * container["startupProbe"]["periodSeconds"] == 1860 + 1200
    assert (pods["spec"]["replicas"], container["resources"]["limits"]) == (4, {"nvidia.com/gpu": 2})
    assert service["spec"]["selector"] == pods["spec"]["template"]["metadata"]["labels"]
