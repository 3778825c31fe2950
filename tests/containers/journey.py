"""From a Kubernetes Deployment to a patched one that serves, and from the Dockerfile to a study. For any image."""

import json
import shutil
import subprocess
import sys

from tests.podman import private_network
from tests.standin.lab import ROOT, until

DEPLOYMENT = """\
apiVersion: apps/v1
kind: Deployment
metadata: {{name: chat}}
spec:
  replicas: 1
  selector: {{matchLabels: {{app: chat}}}}
  template:
    metadata: {{labels: {{app: chat}}}}
    spec:
      containers:
        - name: engine
          image: {image}
          args:
            - /models/{model.name}
            - --max-num-seqs
            - "1"  # to save memory
            - --max-model-len=512
            - --gpu-memory-utilization=0.2
            - --dtype=float32
            - --enforce-eager
          env:
            - {{name: VLLM_NO_USAGE_STATS, value: "1"}}
            - {{name: VLLM_HOST_IP, value: 127.0.0.1}}
            - {{name: GLOO_SOCKET_IFNAME, value: lo}}
          volumeMounts:
            - {{name: model, mountPath: /models/{model.name}, readOnly: true}}
            - {{name: shm, mountPath: /dev/shm}}
      volumes:
        - {{name: model, hostPath: {{path: {model}, type: Directory}}}}
        - {{name: shm, emptyDir: {{medium: Memory, sizeLimit: 2Gi}}}}
"""
PINNED = {
    "max-num-batched-tokens": 2048,
    "gpu-memory-utilization": 0.2,
    "enforce-eager": True,
    "dtype": "float32",
    "enable-prefix-caching": True,
    "speculative-config": None,
}
_IS_READY = (
    "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000, timeout=5); "
    "c.request('GET', '/health'); assert c.getresponse().status == 200"
)


def study_file(lab, **settings):
    """Eight users meet a server that takes one request at a time. Batching them helps on any processor."""
    study = {"name": "study", "gpus": 0, "objective": "latency", "concurrency": 8, "lossless": True, "set": PINNED}
    (lab.path / "study.yaml").write_text(json.dumps(study | {"input_tokens": 8, "output_tokens": 12} | settings))
    return "study.yaml"


def tune_patch_and_serve(lab, podman, image, model, **settings):
    manifest = lab.path / "deployment.yaml"
    manifest.write_text(before := DEPLOYMENT.format(image=image, model=model))
    subprocess.run(["git", "init", "--quiet"], cwd=lab.path, check=True)
    study = study_file(lab, space={"max-num-seqs": [1, 8]}, trials=2, **settings)
    running = lab.start("run", study, "--baseline", manifest.name, "--runtime", "podman", "--json")
    result = json.loads(lab.finish(running, timeout_s=1500).stdout)
    assert (result["verdict"], result["winner"]["flags"]["max-num-seqs"]) == ("better", 8), result["reason"]
    assert result["winner"]["image"] == f"{image}@{podman('image', 'inspect', '--format', '{{.Digest}}', image)}"
    assert not podman.containers()

    patch = lab.autotune("export", "study", "--format", "patch").stdout
    subprocess.run(["git", "apply"], input=patch, text=True, cwd=lab.path, check=True)
    assert '- "8"  # to save memory' in manifest.read_text()
    assert set(before.splitlines()) - set(manifest.read_text().splitlines()) == {'            - "1"  # to save memory'}
    with private_network() as inside:
        podman("kube", "play", "--network=host", manifest, prefix=inside)
        _assert_it_serves(lab, podman, inside, model)

    (lab.bin / "docker").symlink_to(shutil.which("podman"))  # As Podman's own compatibility package does.
    script = lab.autotune("export", "study", "--format", "docker").stdout
    assert result["winner"]["image"] in script
    environment = lab.environment | {"MODEL_DIR": str(model), "PATH": f"{lab.bin}:{lab.environment['PATH']}"}
    with private_network() as inside:
        subprocess.run([*inside, "sh", "-ec", script], env=environment, check=True, stdout=subprocess.DEVNULL)
        _assert_it_serves(lab, podman, inside, model)
    return result


def _assert_it_serves(lab, podman, inside, model):
    ask = [*inside, "sh", "-c", 'sleep 0.5; "$@"', "sh", sys.executable, "-S", "-c", _IS_READY]

    def is_ready():
        return subprocess.run(ask, capture_output=True).returncode == 0

    def has_died():
        return podman("inspect", "--format={{.State.Running}} {{.RestartCount}}", engine) != "true 0"

    try:
        (engine,) = [each for each in podman.containers() if podman("inspect", "--format={{.IsInfra}}", each) != "true"]
        until(lambda: is_ready() or has_died(), 400)
        assert not has_died(), podman("logs", "--tail=40", engine, stderr=True)
        shared = podman("exec", engine, "python3", "-c", "import shutil; print(shutil.disk_usage('/dev/shm').total)")
        assert int(shared) >= 2**30, "vLLM does not start with a container's usual 64 MiB"
        sizes = ["--input-tokens", 8, "--output-tokens", 4, "--requests", 3, "--tokenizer", model]
        measured = lab.json("bench", "--url", "http://127.0.0.1:8000", *sizes, prefix=inside)
        assert (measured["requests_ok"], measured["output_tokens"]) == (3, 12)
    finally:
        podman.clear()


def build_the_dockerfile_and_run_a_study(lab, podman, image, model, **settings):
    """pip fetches the wheels here, with this machine's settings, so that the build itself needs no network."""
    wheels, constraints = lab.path / "wheels", ROOT / "requirements/dev.txt"
    download = ["pip", "--quiet", "download", "--dest", wheels, "-c", constraints, f"{ROOT}[postgres]", "hatchling"]
    subprocess.run([sys.executable, "-m", *download], check=True)
    (wheels / "pip.conf").write_text("[global]\nno-index = true\nfind-links = /wheels\n")
    offline = ["--network=none", f"--volume={wheels}:/wheels:ro", f"--volume={wheels}/pip.conf:/etc/pip.conf:ro"]
    podman("build", "--pull=never", *offline, f"--build-arg=ENGINE_IMAGE={image}", "--tag=localhost/autotune", ROOT)

    pins = PINNED | {"max-model-len": 512}
    study = study_file(lab, model="/model", trials=1, set=pins, **settings)
    options = ["--rm", "--init", "--pull=never", "--network=none", "--shm-size=2g", "--pids-limit=-1"]
    mounts = [f"--volume={lab.path}:/study", f"--volume={model}:/model:ro"]
    result = json.loads(podman("run", *options, *mounts, "localhost/autotune", "run", study, "--json"))
    assert [trial["state"] for trial in result["trials"]] == ["complete"]
    assert lab.json("show", "study")["winner"]["output_tok_per_s"] > 0
