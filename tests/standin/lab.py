"""A folder with a model, stand-in engines and declared GPUs, in which the real command line runs."""

import json
import os
import signal
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path

import psutil

from tests.standin.engine import WORDS

ROOT = Path(__file__).parents[2]
NVML = ROOT / "tests/standin/nvml"
# The shape of an 8B Llama, so that the memory model and the roofline have something real to work on.
CONFIG = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "torch_dtype": "bfloat16",
}
SMALL = ["--input-tokens", "32", "--output-tokens", "12", "--probe-time", "0.5s"]
# Leaves the stand-in's own knob, `flavour`, and whatever a test adds.
PINNED = {
    "tensor-parallel-size": 1,
    "max-num-seqs": 16,
    "max-num-batched-tokens": 2048,
    "gpu-memory-utilization": 0.9,
    "enforce-eager": False,
    "max-cudagraph-capture-size": 128,
    "dtype": "auto",
    "kv-cache-dtype": "auto",
    "quantization": None,
    "enable-prefix-caching": True,
    "speculative-config": None,
}


def write_model(folder, **config):
    from tokenizers import Tokenizer, models, pre_tokenizers

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    (folder / "model.safetensors").write_bytes(b"")
    words = {f"w{number:03}": number for number in range(WORDS)}
    tokenizer = Tokenizer(models.WordLevel(words | {"?": WORDS}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return value


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Lab:
    def __init__(self, path):
        self.path, self.bin, self.model = path, path / "bin", write_model(path / "model")
        self.bin.mkdir()
        self.command = [sys.executable, "-m", "autotune"]
        self.environment = os.environ | {
            "PATH": f"{self.bin}:{os.environ['PATH']}",
            "AUTOTUNE_HOME": str(path / "home"),
            "HF_HUB_OFFLINE": "1",
            # This checkout, whichever one the environment has installed.
            "PYTHONPATH": f"{NVML}:{ROOT}",
            "STANDIN_GPUS": str(path / "gpus.json"),
        }
        self.environment.pop("CUDA_VISIBLE_DEVICES", None)
        self.gpus(1)
        self.engine("vllm")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        """Fails if an engine's process is left."""
        try:
            until(lambda: not self.survivors(), 30)
        finally:
            for pid in self.survivors():
                os.kill(pid, signal.SIGKILL)

    def enter(self, monkeypatch):
        """For a command that starts no Ray: it can run in this process, which saves seconds of imports."""
        monkeypatch.chdir(self.path)
        for name, value in self.environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr("autotune.sizing.hardware.pynvml", import_module("tests.standin.nvml.pynvml"))

    def gpus(self, gpus):
        draft = self.path / "gpus.draft"
        draft.write_text(json.dumps([{}] * gpus if isinstance(gpus, int) else gpus))
        draft.replace(self.path / "gpus.json")

    def engine(self, name, **script):
        (self.bin / f"{name}.json").write_text(json.dumps(script))
        executable = self.bin / name
        executable.write_text(
            f"#!{sys.executable} -S\nimport sys\nsys.path.insert(0, {str(ROOT / 'tests/standin')!r})\n"
            f"from engine import main\nmain({name!r}, {str(self.bin / f'{name}.json')!r})\n"
        )
        executable.chmod(0o755)
        return executable

    def study(self, flavours=(), free=(), **settings):
        """A study file whose space is these values of `flavour` and the `free` built-in knobs.

        Its loop is closed unless the settings ask for a rate, since that takes the fewest requests to measure.
        """
        settings = settings if settings.keys() & {"rate", "demand"} else {"arrivals": "closed"} | settings
        pins = {name: value for name, value in PINNED.items() if name not in free}
        space = {"flavour": list(flavours)} if flavours else {}
        study = {"model": str(self.model), "name": "study", "budget": "5m", "slo": "tpot_p95=20ms", "set": pins}
        study |= {"space": space, "input_tokens": 32, "output_tokens": 12, "probe_time": "0.5s"} | settings
        (self.path / "study.yaml").write_text(json.dumps(study))
        return self.path / "study.yaml"

    def start(self, *arguments, prefix=(), **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "start_new_session": True} | options
        command = [*prefix, *self.command, *map(str, arguments)]
        return subprocess.Popen(command, cwd=self.path, env=self.environment, text=True, **options)

    def autotune(self, *arguments, code=0, prefix=()):
        return self.finish(self.start(*arguments, prefix=prefix), code)

    def finish(self, process, code=0, timeout_s=500):
        try:
            out, err = process.communicate(timeout=timeout_s)
        finally:
            process.kill()
        assert process.returncode == code, err
        assert "Traceback" not in err, err
        return subprocess.CompletedProcess(process.args, process.returncode, out, err)

    def json(self, *arguments, **options):
        return json.loads(self.autotune(*arguments, "--json", **options).stdout)

    def events(self, kind="start"):
        file = self.bin / "events.jsonl"
        lines = file.read_text().splitlines(keepends=True) if file.exists() else []
        return [event for line in lines if line.endswith("\n") and (event := json.loads(line))["event"] == kind]

    def survivors(self):
        return [pid for event in self.events() for pid in (event["pid"], event["child"]) if is_running(pid)]
