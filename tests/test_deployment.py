"""From the user's file to its patch, through the command line, with the stand-in engine."""

import subprocess

import pytest

from tests.podman import STANDIN
from tests.standin.lab import SMALL

SCRIPT = """\
#!/bin/bash
export TEAM=hunter-one VLLM_X=1
# One at a time, to be safe.
nohup vllm serve {model} \\
  --max-num-seqs ${{BATCH:-1}} \\
  --max_model_len=2048 --port 80 --api-key hunter-three \\
  --flavour '{{"password": "hunter-two"}}' > serve.log 2>&1 &
"""


@pytest.fixture
def script(lab):
    (lab.path / "serve.sh").write_text(SCRIPT.format(model=lab.model))
    return lab.path / "serve.sh"


def check_secrets(lab, *outputs):
    """The engine got them, and nothing else has them."""
    for start in lab.events():
        assert (start["environment"]["TEAM"], start["flags"]["flavour"]) == ("hunter-one", '{"password": "hunter-two"}')
    stored = [file.read_bytes() for file in lab.path.glob("runs/**/*") if file.is_file()]
    assert lab.events() and not [data for data in [*stored, *map(str.encode, outputs)] if b"hunter" in data]


@pytest.mark.slow
def test_a_script_is_tuned_and_given_back(lab, script):
    study = lab.study(free=["max-num-seqs"], space={"max-num-seqs": [1, 16]}, model=None, baseline="serve.sh", trials=2)
    done = lab.autotune("run", study, "--slo", "ttft_p95=100ms,tpot_p95=20ms")
    assert done.stderr.index("understood") < done.stderr.index("Hardware")
    first = lab.events()[0]
    assert first["flags"].keys() == {"host", "port", "max-num-seqs", "max-model-len", "flavour"}, "as it was typed"
    assert (first["flags"]["max-num-seqs"], first["environment"]["VLLM_X"]) == ("1", "1")
    assert all(each["flags"]["max-model-len"] == "2048" and each["flags"]["port"] != "80" for each in lab.events())
    patch = lab.autotune("export", "study", "--format", "patch").stdout
    check_secrets(lab, done.stdout, done.stderr)

    subprocess.run(["git", "apply"], input=patch, text=True, cwd=lab.path, check=True)
    read = lab.json("plan", "--baseline", script, "--gpu-type", "H100")["baseline"]
    assert read["flags"] == lab.json("show", "study")["winner"]["flags"] and read["flags"]["max-num-seqs"] > 1
    assert "# One at a time" in script.read_text() and "hunter-two" in script.read_text()


def test_bench_and_doctor_take_a_file(lab, script):
    bench = lab.autotune("bench", "--command", script, *SMALL)
    doctor = lab.autotune("doctor", "--command", script, "--no-probe-device", "--target-tok-per-s", "100")
    assert all("understood" in each.stderr and "--max-num-seqs 1" in each.stderr for each in (bench, doctor))
    assert f"--baseline {script}" in doctor.stdout
    check_secrets(lab, bench.stdout, bench.stderr, doctor.stdout, doctor.stderr)


@pytest.mark.slow
def test_bench_runs_the_image_of_a_docker_command(lab, podman):
    lab.environment["CUDA_VISIBLE_DEVICES"] = ""
    command = f"docker run --privileged -p 80:8000 -e TEAM=hunter-one {STANDIN} vllm serve {lab.model} --max-num-seqs 2"
    done = lab.autotune("bench", "--command", command, *SMALL)
    (start,) = podman.events()
    assert (start["environment"]["TEAM"], start["flags"]["max-num-seqs"]) == ("hunter-one", "2")
    assert "--privileged, --publish" in done.stderr and "hunter" not in done.stderr and not podman.containers()
