"""The Ray that autotune starts for itself."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.standin.lab import ROOT

SCRIPT = """
import json, os
from autotune.bench.ray.start import connected

def look():
    import autotune
    home = os.environ["HOME"]
    return {"home": home, "mode": os.stat(home).st_mode & 0o777, "files": os.listdir(home)}

with connected(None):
    import ray
    print(json.dumps(ray.get(ray.remote(num_cpus=0)(look).remote())))
"""


@pytest.mark.slow
def test_a_user_install_starts_ray_and_its_workers_home_is_private(tmp_path):
    """Every package is found only through the user's site folder, as after `pip install --user`."""
    user_site = Path(sysconfig.get_path("purelib", "posix_user", {"userbase": tmp_path / ".local"}))
    user_site.mkdir(parents=True)
    (user_site / "everything.pth").write_text("\n".join([str(ROOT), *sys.path]))
    environment = {"HOME": str(tmp_path), "PATH": os.defpath}
    python = Path(sys.executable).resolve()  # Outside a virtual environment, which has no user site.
    done = subprocess.run([python, "-c", SCRIPT], env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout)
    assert seen["mode"] == 0o700 and "ray_bootstrap_config.yaml" in seen["files"]
    assert not Path(seen["home"]).exists()
