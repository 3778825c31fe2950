"""What a study does not store, an export takes from where it runs. And the Slurm script."""

import pytest
import yaml

from autotune import StudySpec
from autotune.export import FORMATS, export
from autotune.jobs.understood import Understood
from autotune.spec.deployed.read import read_deployed
from tests import samples
from tests.export.test_export import ENVIRONMENT, FLAGS, made, odd, records, run

BASELINE = """TEAM=hunter-1 vllm serve org/model --kv-transfer-config '{"password": "hunter-2", "cost": "$1"}'"""
GIVEN = {"TEAM": "search", "AUTOTUNE_SECRET_1": "new-password"}
CONFIG = '{"password": "new-password", "cost": "$1"}'


def exported(folder, format, **settings):
    spec = StudySpec(baseline=BASELINE)
    result, deployment = made(folder, flags=Understood.of(spec.deployed).flags, **settings)
    samples.amend(result, spec=spec)
    return export(result, deployment, format)


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_names_what_it_does_not_hold(tmp_path, format):
    text = exported(tmp_path, format)
    assert "hunter" not in text and "TEAM, AUTOTUNE_SECRET_1" in text


@pytest.mark.parametrize("format", ["shell", "sbatch", "docker"])
def test_a_script_fills_in_its_secrets(tmp_path, format):
    run(tmp_path, ["bash"], exported(tmp_path, format), **GIVEN)
    (started,) = records(tmp_path)
    assert CONFIG in started["argv"] and ("TEAM" in started["argv"]) == (format == "docker")


def test_manifests_refer_to_their_secrets(tmp_path):
    compose = read_deployed(exported(tmp_path / "a", "compose"), GIVEN)
    assert compose.private.items() >= GIVEN.items()
    (container,) = next(yaml.safe_load_all(exported(tmp_path / "b", "k8s")))["spec"]["template"]["spec"]["containers"]
    assert '{"password": "$(AUTOTUNE_SECRET_1)", "cost": "$$1"}' in container["args"]
    assert {each["name"] for each in container["env"] if "valueFrom" in each} >= GIVEN.keys()


def test_a_batch_job_shares_out_the_gpus_that_slurm_gave_it(tmp_path):
    script = export(*odd(tmp_path, replicas=2), "sbatch")
    assert script.startswith("#!/bin/bash\n#SBATCH ") and "\n#SBATCH --gpus-per-node=4\n" in script
    # The recorders end at once, and the job with the first of them. This lets both write first, and needs no nginx.
    patient = script.replace("wait -n", "wait").replace("command -v nginx", "false")
    run(tmp_path, ["bash"], patient, CUDA_VISIBLE_DEVICES="4,5,6,7")
    started = records(tmp_path)
    assert [(each["env"]["CUDA_VISIBLE_DEVICES"], each["argv"][-1]) for each in started] == [
        ("4,5", "8001"),
        ("6,7", "8002"),
    ]
    assert all(each["env"].items() >= ENVIRONMENT.items() and FLAGS["odd-2"] in each["argv"] for each in started)


@pytest.mark.parametrize("format", ["shell", "docker", "compose", "k8s", "systemd", "sbatch"])
def test_an_export_can_be_the_next_baseline(tmp_path, format):
    flags = {"max-num-seqs": 8, "speculative-config": '{"method": "ngram", "odd": "it\'s $HOME 100%"}'}
    found = Understood.of(read_deployed(export(*made(tmp_path, flags=flags), format), {}))
    assert found.model == "org/model" and found.flags == flags
