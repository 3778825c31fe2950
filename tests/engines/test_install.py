"""`autotune engine install`, with the real uv and wheels made here."""

import json
import subprocess
import zipfile

import pytest
from uv import find_uv_bin

from autotune.engines import ENGINES

# As vLLM does, it fetches its kernels with the pip of its own environment.
ENGINE = """
import json, os, pathlib, subprocess, sys
def main():
    seen = {"argv": sys.argv[1:], "venv": os.environ["VIRTUAL_ENV"], "path": os.environ["PATH"]}
    pathlib.Path(sys.prefix, "asked.json").write_text(json.dumps(seen))
    print("fetching")
    sys.exit(int(os.environ.get("FETCH_FAILS", 0)) or subprocess.call([sys.executable, "-m", "pip"]))
"""


def wheel(folder, name, version, requires=(), code=""):
    info = f"{name}-{version}.dist-info"
    needs = "".join(f"Requires-Dist: {each}\n" for each in requires)
    with zipfile.ZipFile(path := folder / f"{name}-{version}-py3-none-any.whl", "w") as archive:
        archive.writestr(f"{name}.py", code)
        archive.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/entry_points.txt", f"[console_scripts]\n{name} = {name}:main\n" if code else "")
        archive.writestr(f"{info}/RECORD", "")
    return path


@pytest.fixture
def home(lab):
    """The wheels in the lab's folder are all that can be installed."""
    (lab.path / "uv.toml").write_text("no-index = true\nno-cache = true\n")
    lab.environment |= {"PIP_FIND_LINKS": str(lab.path), "UV_CONFIG_FILE": str(lab.path / "uv.toml")}
    for name, version in ("pip", "1"), ("torch", "2.10.0"), ("torch", "2.12.1"):
        wheel(lab.path, name, version)
    for name in "vllm", "lmdeploy":
        wheel(lab.path, name, "1.0", ["torch"], ENGINE)
    return lab.path / "home"


def installed(folder):
    return {each.name.removesuffix(".dist-info") for each in folder.glob("lib/*/site-packages/*.dist-info")}


def test_kernels_are_fetched_only_on_request_by_the_engine_in_its_own_environment(lab, home):
    lab.autotune("engine", "install", "vllm")
    assert installed(home / "vllm") == {"vllm-1.0", "torch-2.12.1"} and not (home / "vllm/asked.json").exists()
    done = lab.autotune("engine", "install", "vllm", "--kernels")
    seen = json.loads((home / "vllm/asked.json").read_text())
    assert (seen["argv"], seen["venv"]) == (["download-kernels"], str(home / "vllm"))
    assert seen["path"].startswith(f"{home}/vllm/bin:")
    assert done.stdout == f"{home}/vllm/bin/vllm\n" and "fetching" in done.stderr


def test_a_failed_fetch_leaves_the_earlier_install(lab, home):
    lab.autotune("engine", "install", "vllm")
    wheel(lab.path, "vllm", "2.0", code=ENGINE)
    lab.environment["FETCH_FAILS"] = "1"
    assert "Install without --kernels" in lab.autotune("engine", "install", "vllm", "--kernels", code=1).stderr
    assert installed(home / "vllm") == {"vllm-1.0", "torch-2.12.1"} and len(list(home.iterdir())) == 1
    assert "Leave --kernels out" in lab.autotune("engine", "install", "lmdeploy", "--kernels", code=2).stderr


def test_lmdeploy_gets_a_torch_for_its_own_cuda_unless_the_wheel_is_the_users(lab, home):
    lab.autotune("engine", "install", "lmdeploy")
    assert "torch-2.10.0" in installed(home / "lmdeploy")
    lab.autotune("engine", "install", "lmdeploy", "--wheel", lab.path / "lmdeploy-1.0-py3-none-any.whl")
    assert "torch-2.12.1" in installed(home / "lmdeploy")


@pytest.mark.verify
def test_the_published_lmdeploy_resolves_to_one_cuda():
    engine = ENGINES["lmdeploy"]
    command = [find_uv_bin(), "pip", "compile", "--quiet", "--no-annotate", "--python-platform", "linux", "-"]
    wanted = "\n".join([f"lmdeploy=={engine.version}", *engine.constraints])
    resolved = subprocess.run(command, input=wanted, capture_output=True, text=True, check=True).stdout
    assert resolved.count("nvidia-nccl-") == 1 and "cu13" not in resolved
