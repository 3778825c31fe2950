"""Real vLLM is made to fail, and the doctor must name the cause from its log alone."""

import json
import os
import signal
import socket
import subprocess
from contextlib import suppress

import pytest

from autotune.jobs.doctor import doctor
from autotune.sizing.hub import download, locate
from tests.real.engines import HOME, MODEL, QUIET

pytestmark = pytest.mark.verify

VLLM = HOME / "vllm/bin/vllm"
SMALL = "--max-model-len 512 --gpu-memory-utilization 0.2"
NOVEL = {"model_type": "novel9", "architectures": ["Novel9ForCausalLM"]}


@pytest.mark.parametrize(
    ("cause", "arguments"),
    [
        ("bad_flag", "./model --no-such-flag 3"),
        ("context_too_long", "./model --max-model-len 100000"),
        ("bad_parallelism", f"./model {SMALL} --tensor-parallel-size 2"),
        ("port_in_use", f"./model {SMALL}"),
        ("unsupported_model", "./novel"),
        ("remote_code", "./remote"),
        ("model_access", "nobody/no-such-model"),
        ("kv_too_small", "./model --max-model-len 512 --gpu-memory-utilization 0.001"),
        ("kv_too_small", "./model --gpu-memory-utilization 0.2 --kv-cache-memory-bytes 10000000"),
    ],
)
def test_a_provoked_failure_gets_its_cause_first(cause, arguments, tmp_path):
    for name, config in (("novel", NOVEL), ("remote", NOVEL | {"auto_map": {"AutoConfig": "novel.NovelConfig"}})):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    (tmp_path / "model").symlink_to(download(locate(MODEL)))
    log = tmp_path / "engine.log"
    with socket.create_server(("127.0.0.1", 0)) as holder, log.open("wb") as output:
        address = ["--host", "127.0.0.1", "--port", str(holder.getsockname()[1])]
        if cause != "port_in_use":
            holder.close()
        process = subprocess.Popen(
            [VLLM, "serve", *arguments.split(), "--enforce-eager", *address],
            cwd=tmp_path,
            env=os.environ | QUIET | {"HF_HUB_OFFLINE": "1"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            assert process.wait(300) != 0
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    assert doctor(log=log).findings[0].cause == cause
