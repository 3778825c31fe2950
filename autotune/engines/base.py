"""What autotune needs to know about an engine."""

import json
import math
import re
import shlex
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from packaging.version import InvalidVersion, Version

from autotune.engines.dials import Dials
from autotune.errors import InputError
from autotune.records import CHECKPOINT, IMAGE, Knobs, Memory, Startup, Task, Value
from autotune.sizing.cards import Card
from autotune.sizing.checkpoint import Checkpoint
from autotune.sizing.draft import Draft, Method, Speculation
from autotune.sizing.memory import Shape
from autotune.sizing.model import Model
from autotune.spec.client_request import Chat, ClientRequest, Texts
from autotune.spec.command import Command, config_argv, flags_to_knobs, knobs_to_argv, parse_command
from autotune.spec.files import read_settings
from autotune.spec.space import Knob

LOOPBACK = "127.0.0.1"

Json = dict[str, Any]
# Sends a body to a path of the running server. None means that the server refused it.
Post = Callable[[str, Json], Json | None]
Number = TypeVar("Number", int, float)

_DTYPES = {"half": "float16", "float": "float32"}


@dataclass(frozen=True)
class Host:
    """What the machine and the install have for an engine. The defaults stand for an unknown one, with enough."""

    # For each of its GPUs: the RAM, and the room in /dev/shm.
    ram_gib: float = math.inf
    shm_gib: float = math.inf
    # The compilers and kernel packages that the engine lacks, by their names in `Toolchain`.
    missing: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Setting:
    """The model, its drafts, the card and the engine's version: all that is fixed while the knobs vary."""

    model: Model
    card: Card
    version: str
    drafts: tuple[Draft, ...] = ()
    checkpoints: tuple[Checkpoint, ...] = ()
    # The version in each image that competes with the first.
    images: Mapping[str, str] = field(default_factory=dict, hash=False)
    host: Host = Host()

    def given(self, knobs: Knobs) -> "Setting":
        """With the model and the version as the checkpoint and the image that these knobs name have them."""
        named = next((each for each in self.checkpoints if each.name == knobs.get(CHECKPOINT)), None)
        setting = replace(self, version=self.images[str(knobs[IMAGE])]) if knobs.get(IMAGE) in self.images else self
        return replace(setting, model=named.model) if named else setting

    def speculation(self, method: Method, depth: int, draft: object = None, width: int | None = None) -> Speculation:
        """`draft` is the checkpoint that a command names."""
        drafter = next((each.model for each in self.drafts if each.name == draft), None)
        return Speculation(method, depth, width or depth + 1, self.model.mtp if method == "mtp" else drafter)

    def since(self, version: str) -> bool:
        return is_since(self.version, version)

    def lacks(self, capability: float) -> bool:
        return not self.card.is_cpu and self.card.capability < capability

    def context(self, knobs: Knobs, flag: str) -> int:
        longest = self.model.max_context or 2048
        return longest if knobs.get(flag) in ("auto", -1) else number(knobs, flag, longest)

    def dtype(self, asked: Value) -> str:
        """All three engines run a float32 checkpoint in 16 bits, and fall to float16 on a GPU without bfloat16."""
        if asked not in (None, "auto"):
            return _DTYPES.get(str(asked), str(asked))
        return "bfloat16" if self.model.dtype != "float16" and not self.lacks(8.0) else "float16"

    def kv_dtype(self, asked: Value) -> str:
        """A ModelOpt checkpoint may ask for an fp8 cache itself."""
        stored = self.model.quantization
        return "fp8" if asked == "auto" and stored and stored.fp8_cache and "modelopt" in stored.method else str(asked)


@dataclass(frozen=True)
class Invocation:
    """A user's command, understood."""

    executable: str
    model: str | None
    revision: str | None
    knobs: Knobs


class Engine(ABC):
    name: ClassVar[str]
    # The newest release whose source this adapter was checked against.
    version: ClassVar[str]
    # The oldest whose own parser has accepted every knob that autotune offers.
    checked_since: ClassVar[str]
    subcommand: ClassVar[tuple[str, ...]]
    # The module of the older `python -m` way to start it.
    module: ClassVar[str | None] = None
    # The first release that has the subcommand, where that way came first.
    subcommand_since: ClassVar[str] = "0"
    # The flag that carries the model, or None if it is the first argument.
    model_flag: ClassVar[str | None] = None
    host_flag: ClassVar[str] = "host"
    port_flag: ClassVar[str] = "port"
    served_name_flag: ClassVar[str] = "served-model-name"
    context_flag: ClassVar[str]
    default_port: ClassVar[int]
    # Other spellings of its flags, without dashes.
    aliases: ClassVar[dict[str, str]] = {}
    # Whether `--no-FLAG` turns a switch off.
    negates: ClassVar[bool] = False
    reads_config_file: ClassVar[bool] = True
    # Whether `--FLAG.FIELD VALUE` sets a field of a JSON flag.
    reads_dotted_flags: ClassVar[bool] = False
    help_flags: ClassVar[tuple[str, ...]] = ("--help",)
    # The words of its command that installs precompiled kernels.
    fetches_kernels: ClassVar[tuple[str, ...]] = ()
    # What an install of its published wheel must hold its dependencies to.
    constraints: ClassVar[tuple[str, ...]] = ()
    ready_path: ClassVar[str] = "/health"
    image: ClassVar[str]
    runs_on_cpu: ClassVar[bool] = False
    # Whether it serves models that embed or rerank.
    pools: ClassVar[bool] = True
    # Whether it refuses to choose among a request's tools unless it was launched with a parser for them.
    tools_need_parser: ClassVar[bool] = True
    # The flag that lists its LoRA adapters.
    adapters_flag: ClassVar[str]
    # With one of these parallel sizes over 1, it may start a Ray of its own unasked.
    ray_sizes: ClassVar[tuple[str, ...]] = ()
    # Whether every start on a GPU compiles with Triton, which needs a C compiler and Python.h.
    always_compiles: ClassVar[bool] = True
    # What it lacks without the machine's nvcc, if anything.
    needs_nvcc_for: ClassVar[str | None] = None
    # Whether a launch for tuning is given the downloaded folder instead of the hub id.
    loads_folder: ClassVar[bool] = False
    # Whether `log_likelihood` works whatever the knobs are.
    always_scores: ClassVar[bool] = True
    # Part of every launch and every export.
    environment: ClassVar[dict[str, str]] = {}
    # The user's variables with these prefixes change how it runs, so exports carry them.
    environment_prefixes: ClassVar[tuple[str, ...]]
    # Only for tuning; never exported.
    tuning_environment: ClassVar[dict[str, str]] = {}
    tuning_flags: ClassVar[Knobs] = {}
    # Besides those in isolation.py, the flags and variables by which it reaches outside a study, as shell patterns.
    outward: ClassVar[str] = ""
    # The variable, or failing that the flag, that gives it an API key.
    api_key: ClassVar[str]
    # How its scheduler limits are changed while it runs, if they can be.
    dials: ClassVar[type[Dials] | None] = None
    # Whether its 4-bit weights are fast only with Marlin's kernels; and since when it takes those whatever it is told.
    needs_marlin: ClassVar[bool] = True
    picks_marlin_since: ClassVar[str | None] = None
    # How old the gauges in its metrics may be.
    gauge_lag_s: ClassVar[float] = 0
    # Its knobs by purpose: tp, batch, token_budget, memory, eager, kv_dtype, prefix_cache, and where it has them
    # graph_batch, graph_tokens, quantization, speculation, dp_attention, dcp, attention, moe, all_to_all,
    # stream_interval and front_ends.
    roles: ClassVar[dict[str, str]]
    # A new value of one of these misses its compile cache.
    compiled_knobs: ClassVar[tuple[str, ...]] = ()
    # Its Prometheus names for the fields of `Telemetry`.
    metrics: ClassVar[dict[str, tuple[str, ...]]]
    # Log lines of its own for the causes in fault_kinds.yaml, as patterns. That of slow_kernels captures their name.
    faults: ClassVar[dict[str, str]] = {}
    # Besides its roles, the flags that its errors call by their names in Python.
    flags_in_errors: ClassVar[list[str]] = []

    @abstractmethod
    def defaults(self, setting: Setting) -> Knobs:
        """What its knobs are when a command does not name them. None means that it works the value out."""

    @abstractmethod
    def shape(self, knobs: Knobs, setting: Setting) -> Shape:
        """What these knobs, over the defaults, amount to."""

    @abstractmethod
    def memory(self, knobs: Knobs, setting: Setting) -> Memory: ...

    def objection(self, knobs: Knobs, setting: Setting) -> str | None:
        """Why it would refuse these knobs, memory and divisibility aside."""
        is_too_old = setting.lacks(8.0) and self.shape(knobs, setting).dtype == "bfloat16"
        return "bfloat16 needs compute capability 8.0" if is_too_old else None

    @abstractmethod
    def read_log(self, log: str) -> Startup: ...

    @abstractmethod
    def log_likelihood(self, post: Post, model: str, tokens: list[int], start: int) -> float | None:
        """The summed log-probability of `tokens[start:]`, or None if this launch cannot tell."""

    def request(self, model: str, request: ClientRequest) -> tuple[str, Json]:
        """The request's path and body in this engine's API. Whatever writes text is streamed."""
        prompt, body = request.prompt, {"model": self.adapted(model, request.adapter) if request.adapter else model}
        if isinstance(prompt, Texts):
            if prompt.query is None:  # The encoding that OpenAI's own clients ask for.
                return "/v1/embeddings", body | {"input": prompt.documents, "encoding_format": "base64"}
            return "/v1/rerank", body | {"query": prompt.query, "documents": prompt.documents}
        streamed = body | {
            "max_tokens": request.output_tokens,
            "ignore_eos": not request.may_end_early,
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
            **request.settings,
        }
        if isinstance(prompt, Chat):
            choice = {"tool_choice": "none"} if prompt.tools and self.tools_need_parser else {}
            return "/v1/chat/completions", streamed | prompt.as_json() | choice
        ids = {"return_token_ids": True} if request.is_continued else {}
        return "/v1/completions", streamed | {"prompt": prompt} | ids

    def adapted(self, model: str, adapter: str) -> str:
        """The name under which it serves a LoRA adapter."""
        return adapter

    def adapters(self, knobs: Knobs) -> list[str]:
        """The names of those that a launch serves. Each is NAME=PATH, a path, or JSON with its name."""
        given = knobs.get(self.adapters_flag) or []
        return [_adapter_name(each) for each in (given if isinstance(given, list) else [str(given)])]

    def task(self, knobs: Knobs) -> Task | None:
        """What these flags make of a model, if they say."""
        return None

    def flags_for(self, task: Task) -> Knobs:
        """What a launch needs for this task, whatever the model."""
        return {}

    def defaults_beside(self, knobs: Knobs, setting: Setting) -> Knobs:
        """Its defaults in a command that has these knobs, some of which move others."""
        return self.defaults(setting)

    def loads_consolidated(self, model: str, knobs: Knobs) -> bool:
        """Whether it takes Mistral's own files from a repository that holds its weights in both formats."""
        return False

    def local_flags(self, flags: Knobs) -> set[str]:
        """Of its outward flags, those that reach nothing outside with these values."""
        return set()

    def image_tag(self, release: str) -> str:
        return f"v{release}"

    def version_in(self, image: str | None) -> str | None:
        """The release that an image's tag names. A tag may also name CUDA's or a date, whose first number is higher."""
        tag = (image or "").partition("@")[0].rpartition("/")[2].partition(":")[2]
        found = re.findall(r"(?<![\d.])\d+\.\d+\.\d+", tag)
        return next((each for each in found if Version(each).major <= Version(self.version).major), None)

    def pinned(self, flags: Knobs, revision: str) -> Knobs:
        """These flags, with those that hold the model to a commit."""
        return {"revision": revision, **flags}

    def start_environment(self, flags: Knobs) -> dict[str, str]:
        """The variables that these flags need in order to start, in a trial and in its export."""
        return {}

    def shm_gib(self, flags: Knobs) -> int:
        """The /dev/shm that these flags need; 0 if the usual size will do."""
        return 0

    def unsafe(self, flags: Knobs) -> str | None:
        """Why a trial with these flags could not be kept to its own GPUs and to loopback, with the remedy."""
        return None

    def offers(self, setting: Setting) -> dict[str, Knob]:
        """The knobs whose values follow the model, the card or the version. They replace those of its space file."""
        return {}

    def idle(self, knobs: Knobs) -> list[str]:
        """The built-in knobs that the parallel layout leaves without effect."""
        return []

    def ready_path_at(self, version: str) -> str:
        return self.ready_path

    def queue_limit(self, version: str, running: int, waiting: int) -> Knobs:
        """The flag, if it has one, that makes a replica refuse requests once so many run and so many more wait."""
        return {}

    def side_ports(self, flags: Knobs) -> range:
        """The further ports that a launch takes, counted from the one that it serves on."""
        return range(0)

    def missing_kernels(self, log: str) -> list[str]:
        """The fast kernels that its log says it does without."""
        pattern = self.faults.get("slow_kernels")
        return sorted(set(re.findall(pattern, log))) if pattern else []

    def argv(self, executable: str, model: str, flags: Knobs, host: str, port: int) -> list[str]:
        named = [f"--{self.model_flag}", model] if self.model_flag else [model]
        address: Knobs = {self.host_flag: host, self.port_flag: port}
        return [executable, *self.subcommand, *named, *knobs_to_argv(flags | address)]

    def launcher_words(self, words: list[str]) -> int:
        """How many of a command's first words start this engine; 0 if they do not."""
        count = len(self.subcommand) + 1
        if words[1:3] == ["-m", self.module]:
            return 3
        return count if tuple(words[1:count]) == self.subcommand and self._is_mine(words[0]) else 0

    def _is_mine(self, executable: str) -> bool:
        return self.name in Path(executable).name.lower()

    def understand(self, command: Command) -> Invocation:
        knobs = flags_to_knobs(command.flags, self.aliases)
        if self.reads_config_file and (file := knobs.pop("config", None)):
            saved = read_settings(Path(str(file)), "engine's config file")
            knobs = flags_to_knobs(parse_command(shlex.join(config_argv(saved))).flags, self.aliases) | knobs
        arguments = command.words[self.launcher_words(command.words) :]
        if len(arguments) > 1:
            raise InputError(f"The command has a stray word, {arguments[1]!r}, after the model. Remove or quote it.")
        model = knobs.pop(self.model_flag or "model", None) or next(iter(arguments), None)
        revision = knobs.pop("revision", None)
        knobs.pop(self.host_flag, None)
        knobs.pop(self.port_flag, None)
        executable = command.words[0]
        if command.words[1] == "-m":
            executable = str(Path(executable).with_name(self.name))
        return Invocation(executable, str(model) if model else None, str(revision) if revision else None, knobs)


def is_since(version: str, release: str) -> bool:
    """A version that cannot be read is taken for a recent one."""
    try:
        return Version(version).release >= Version(release).release
    except InvalidVersion:
        return True


def _adapter_name(entry: str) -> str:
    try:
        fields = json.loads(entry)
        return str(fields.get("name") or fields["lora_name"])
    except (ValueError, AttributeError, KeyError):
        return entry.partition("=")[0]


def number(knobs: Mapping[str, Value], name: str, default: Number) -> Number:
    """A knob that must be a positive number. As in vLLM and SGLang, 8k is 8,000 and 8K is 8,192."""
    value = knobs.get(name)
    if value is None:
        return default
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM])", str(value)):
        value = int(float(match[1]) * {"k": 1e3, "K": 2**10, "m": 1e6, "M": 2**20}[match[2]])
    if isinstance(value, bool) or not isinstance(value, int | float) or value <= 0:
        raise InputError(f"{name} must be a positive number, not {value!r}.")
    if isinstance(default, int) and value != int(value):
        raise InputError(f"{name} must be a whole number, not {value!r}.")
    return type(default)(value)


def fraction(knobs: Knobs, name: str, default: float) -> float:
    if (value := number(knobs, name, default)) > 1:
        raise InputError(f"{name} is a share of the memory, so {value:g} is too much. Give a number such as 0.9.")
    return value
