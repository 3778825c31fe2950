"""Finds what went wrong in an engine's log."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from autotune.engines.base import Engine
from autotune.records import Finding
from autotune.secrets import redact

_LONGEST_LINE = 2000
_LONGEST_EVIDENCE = 400
_SAMPLE = 200_000  # An engine names itself as it starts and in its last traceback.


@dataclass(frozen=True)
class _Kind:
    cause: str
    # Names the engine's flags by their roles.
    remedy: str
    # Lower-case patterns, divided by " | ". Each is searched alone, which is fast if it begins with plain text.
    wordings: str
    # A symptom is what the other processes report once one has died. A notice leaves the server running.
    rank: Literal["root", "symptom", "notice"] = "root"


# A line belongs to the first kind that matches it.
_KINDS = (
    _Kind(
        "gpu_busy",
        "Something else holds GPU memory. Find it with nvidia-smi and stop it, pick other GPUs with "
        "CUDA_VISIBLE_DEVICES, or lower {memory} to what is free.",
        r"less than (the )?desired [gc]pu memory | free memory on .* less than | busy or unavailable"
        r" | occupied by other process",
    ),
    _Kind(
        "kv_too_small",
        "Too little is left for the KV cache. Raise {memory}, lower {context}, or use more GPUs with {tp}.",
        r"no available memory for (the )?(kv )?cache | can be stored in (the )?kv.cache | kv.cache is needed"
        r" | than the available kv.cache | enough (\w+ )?memory for (the )?kv"
        r" | insufficient (\w+ )?memory for (the )?kv | available kv cache memory: - | kv.cache (\w+ ){0,2}too small",
    ),
    _Kind(
        "shared_memory",
        "/dev/shm is too small. Start the container with --ipc=host or a larger --shm-size; on Kubernetes, mount "
        "an emptyDir with medium Memory there.",
        r"creating shared memory | attaching to shared memory | space (left )?(in|on) .*/dev/shm | bus error"
        r" | /dev/shm.*(no space|failed|too small) | failed to (extend|create|open|allocate) (/dev/shm|shared memory)"
        r" | insufficient shared memory | unable to (write to|open|mmap) .*(</torch_|shared memory) | sigbus",
    ),
    _Kind(
        "host_out_of_memory",
        "The host ran out of RAM. Give the process or its container more, or run fewer engines at once. "
        "On the CPU, lower {memory}.",
        r"oomkilled | oom-kill | out of memory: kill | cannot allocate memory | defaultcpuallocator | std::bad_alloc"
        r" | running low on memory | \nmemoryerror",
    ),
    _Kind(
        "out_of_memory",
        "The GPU ran out of memory. Lower {memory}, {batch} or {token_budget}. If it was still loading weights, "
        "use more GPUs with {tp}, or a quantized checkpoint.",
        r"out of memory(?! happened) | outofmemoryerror | cuda_error_out_of_memory | cudaerrormemoryallocation"
        r" | cuda oom\b | _status_alloc_failed | not enough gpu memory",
    ),
    _Kind(
        "context_too_long",
        "The model was not made for so long a context. Lower {context} to the model's limit, or leave it out.",
        r"(greater|larger) than the (derived|model's) (max|context)",
    ),
    _Kind(
        "bad_parallelism",
        "The model cannot be cut this way over these GPUs. Choose a {tp} that divides its heads and its "
        "quantization blocks, and let the parallel sizes multiply to no more than the visible GPUs.",
        r"divisible by | rank \d+ is out of (bounds|range) | than the number of available gpus | invalid device ordinal"
        r" | required (gpus|devices) exceeds | not aligned with the quantized weight | duplicate gpu detected"
        r" | pipeline parallelism is (not|only) supported | % (self\.)?(tp|tensor_para|world_size)\w* == 0"
        r" | number of experts in the model must be | than (the )?total available cuda gpus",
    ),
    _Kind(
        "unsupported_dtype",
        "This GPU or model lacks that number format. Use --dtype float16 on a GPU without bfloat16, leave "
        "{kv_dtype} at its default, or choose a checkpoint quantized for this GPU.",
        r"bfloat16 is (only|not) supported | not support (bfloat16|bf16|fp8|float16)(?!.*(fall|casting|marlin))"
        r" | not supported (for|on) .{0,8}the current gpu | fp8\w* (kv cache |data type )?(is )?not supported"
        r" | float16 is not supported for | not implemented for '(bfloat16|half|float8) | \.bf16' requires"
        r" | no valid attention backend | unsupported (data ?type|dtype) | requires (compute )?capability",
    ),
    _Kind(
        "remote_code",
        "The model brings its own Python code. Read it, and if you trust it add --trust-remote-code.",
        r"contains custom code | requires you to execute the"
        r" | (set|setting|pass|using|use) (the \w+ )?.?-*trust.remote.code",
    ),
    _Kind(
        "model_access",
        "The model's files cannot be had. Check its name or path and the network. For a gated or private model, "
        "accept its licence and set HF_TOKEN.",
        r"gatedrepoerror | gated repo | 40[13] client error | 40[13] (forbidden|unauthorized).*(http|token)"
        r" | repositorynotfounderror | repository not found | revisionnotfounderror | localentrynotfounderror"
        r" | invalid repository id | not a valid model identifier | access to model .* is restricted"
        r" | repo id must | couldn't connect to .*(huggingface|load) | cannot find any model weights"
        r" | not appear to have a file named | can't load the configuration | offlinemodeisenabled",
    ),
    _Kind(
        "unsupported_model",
        "This release does not know the model's architecture. Upgrade the engine and its transformers, or try "
        "another engine.",
        r"not recognize this architecture | architectures? .* (are|is) not supported | unrecognized model in"
        r" | unsupported (model )?architecture | unrecognized configuration class | has no \w+ implementation"
        r" | can ?not found rewrite for | model type .* (is )?not supported | unsupported model type",
    ),
    _Kind(
        "bad_flag",
        "The engine refuses a flag or its value. Check the command against this release's --help.",
        r"unrecognized arguments | error: argument | ambiguous option | arguments are required | no such option"
        r" | not match the quantization method | unknown quantization method | input should be (a valid|less|greater)"
        r"(?!.*'body')",
    ),
    _Kind(
        "port_in_use",
        "Another process has the port. Stop it, or choose another with {port}.",
        r"address already in use | eaddrinuse | port \d+ is (already in use|not available)(?!, trying)",
    ),
    _Kind(
        "driver_mismatch",
        "The driver, the GPU and the engine's CUDA build do not go together. Update the driver and reboot, or "
        "install a build of the engine for this driver and GPU.",
        r"driver on your system is too old | driver version is insufficient | driver/library version mismatch"
        r" | no kernel image is available | unsupported toolchain | unsupported display driver"
        r" | forward compatibility was attempted | libcudart\.so\S* cannot open | unsatisfied condition: cuda",
    ),
    _Kind(
        "no_gpu",
        "The engine sees no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES, and give a container --gpus all.",
        r"failed to infer device type | no cuda gpus are available | no cuda-capable device | found no nvidia driver"
        r" | no accelerator | libcuda\.so\S* cannot open | not compiled with cuda",
    ),
    _Kind(
        "disk_full",
        "A disk is full. Make room, or point HF_HOME and TMPDIR at a larger one.",
        r"no space left on device | disk quota exceeded",
    ),
    _Kind(
        "kernel_crash",
        "A GPU kernel failed. Try without CUDA graphs ({eager}), another attention backend or another release. "
        "CUDA_LAUNCH_BLOCKING=1 shows which kernel it was.",
        r"cuda (runtime )?error: | illegal (memory access|instruction) | device-side assert | misaligned address"
        r" | unspecified launch failure | cublas_status_ | triton error | when stream is capturing"
        r" | previous error during capture | segmentation fault | segfault encountered | out of resource: shared",
    ),
    _Kind(
        "hang",
        "The engine stopped making progress. Look at the last lines before this one, and at `py-spy dump` of a "
        "worker. With several GPUs, try NCCL_P2P_DISABLE=1; then try without CUDA graphs ({eager}).",
        r"watchdog timeout | collective operation timeout | watchdog got stuck | timed out waiting for"
        r" | engine iteration timed out | rpc call to \w+ timed out | no heartbeat received",
        "symptom",
    ),
    _Kind(
        "nccl",
        "The GPUs cannot talk to each other. Run again with NCCL_DEBUG=INFO for the reason; try NCCL_P2P_DISABLE=1, "
        "and across nodes set NCCL_SOCKET_IFNAME.",
        r"nccl error | nccl(system|internal|unhandledcuda|remote)error | nccl communicator was aborted"
        r" | nccl warn .*(cuda failure|connect.* (failed|refused|closed))",
        "symptom",
    ),
    _Kind(
        "host_out_of_memory",
        "The process was killed, most often for want of RAM. Check dmesg or the container's memory limit.",
        r"\nkilled\n | \d killed\s | exit(ed with)? code:? 137",
        "symptom",
    ),
    _Kind(
        "context_truncated",
        "It serves a shorter context than was asked for. Raise {memory}, use more GPUs with {tp}, or set {context} "
        "to what you need.",
        r"session_len.? (is |was )?truncated | no enough blocks for",
        "notice",
    ),
    _Kind(
        "backend_fallback",
        "It runs another backend than was asked for, usually a slower one. Mend the install or choose a model that "
        "the backend supports; or name the backend that you want.",
        r"fall(ing)? ?back to (the )?(pytorch (engine|backend)|transformers)",
        "notice",
    ),
    _Kind(
        "context_too_long",
        "Requests were refused for their length. Shorten them, or raise {context}.",
        r"maximum context length is | longer than the (model's context|maximum model) length"
        r" | smaller than the model context length | requested token count exceeds",
        "notice",
    ),
)
_UNKNOWN = _Kind("unknown", "autotune does not know this error. Read the log above it, and search for it.", "")
_PLAIN_NAMES = {
    "memory": "the memory fraction",
    "context": "the context length",
    "tp": "tensor parallel size",
    "batch": "the batch cap",
    "token_budget": "the prefill budget",
    "kv_dtype": "the KV cache's type",
    "eager": "eager mode",
    "port": "its port flag",
}

_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_PREFIX = re.compile(
    r"""(?:\s*(?:
        \([^()]*\bpid=[^()]*\) | [\w.-]*\ *\|(?=\s)  # Process and container.
        | \[(?!Errno|shutdown)[^\[\]]*\]:?  # Rank and source file.
        | [IWEF]?\d[\d:/,.TZ+-]{4,}(?=\s) | -\ (?:\w+\ -(?=\s)|[\w.]+:\d+\ -)? | \w+\.py:\d+\]  # Time and logger.
        | (?:DEBUG|INFO|WARNING|ERROR|CRITICAL)\b:? | std(?:out|err)\ F\b
    ))*\s*""",
    re.VERBOSE,
)
_LEVEL = re.compile(r"\b(DEBUG|INFO|WARNING|ERROR|CRITICAL|FATAL)\b|\w(Warning): ")
# Settings, users' prompts and a traceback's source lines may hold any words.
_QUOTED = re.compile(
    r"""^(?:File "|raise\ |f?["'])|server_args=|non-default\ args|args:\ Namespace|with\ config:
    |Received\ request|Receive:\ obj|\bprompt(?:=|:\ )['"]|HTTP/1\.[01]"\ \d""",
    re.VERBOSE,
)
_EXCEPTION = re.compile(r"[\w.]*(?:Error|Exception)(?::|$)|what\(\):|Fatal Python error|\S+( \S+)?: error: ")
_WRAPPER = re.compile(
    r"initialization failed|failed to start|See (stack trace|root cause)|EngineDead|died|sigquit|BrokenPipe|EOFError"
    r"|Connection (reset|closed)|ChildFailed|Traceback|hit an exception|RayTaskError"
)
_LEAVING = re.compile(r"CancelledError|KeyboardInterrupt|SystemExit|ClientDisconnect")
_READY = re.compile(r"Application startup complete|Uvicorn running on|server is fired up")
_STOPPING = re.compile(r"Shutting down|KeyboardInterrupt|SIGTERM received|\[shutdown\]")
# Only a log full of free text has this many distinct lines. Past them, a line must hold one of these to be read.
_READ_IN_FULL = 20_000
_ALARMING = ("error", "exception", "warn", "fail", "fault", "memory", "timeout", "killed", "shut", "startup complete")
_COUNTERS = str.maketrans("", "", "0123456789abcdef")


@dataclass(frozen=True, slots=True)
class _Line:
    number: int
    level: str
    text: str


def read_faults(log: str, engines: Iterable[Engine]) -> list[Finding]:
    """The faults that a log shows, the root cause first."""
    engines = list(engines)
    lines = list(_distinct_lines(log))
    ready = max((line.number for line in lines if _READY.search(line.text)), default=-1)
    matched = _match(lines, engines)
    ranked: list[tuple[int, int, _Kind, _Line]] = []
    for line, kind in matched.items():
        if kind.rank == "notice":
            ranked.append((3, line.number, kind, line))
        elif line.level != "WARNING":
            ranked.append((0 if kind.rank == "root" else 1, line.number, kind, line))
        elif line.number > ready:  # A server that came up has got over what it warned of.
            ranked.append((2, line.number, kind, line))
    if not any(rank == 0 for rank, *_ in ranked):
        rest = [line for line in lines if line.number > ready and line not in matched]
        if error := _unknown_error(rest, only_exceptions=any(rank == 1 for rank, *_ in ranked)):
            ranked.append((1, error.number, _UNKNOWN, error))

    names = _flag_names(guess_engine(log, engines))
    findings: dict[str, Finding] = {}
    for rank, _, kind, line in sorted(ranked, key=lambda entry: entry[:2]):
        finding = Finding(
            kind.cause, evidence(line.text), kind.remedy.format(**names), "error" if rank < 2 else "warning"
        )
        findings.setdefault(kind.cause, finding)
    return list(findings.values())


def guess_engine(log: str, engines: Iterable[Engine]) -> Engine | None:
    """The engine whose name, flags and own faults the log mentions most. If only one is given, that one."""
    sample = (log if len(log) < 2 * _SAMPLE else log[:_SAMPLE] + log[-_SAMPLE:]).lower()
    dashed = sample.replace("_", "-")
    scores = {
        engine: sum(map(dashed.count, (engine.name, engine.context_flag, engine.roles["memory"])))
        + sum(len(re.findall(pattern, sample, re.IGNORECASE)) for pattern in engine.faults.values())
        for engine in engines
    }
    best = max(scores, key=scores.__getitem__, default=None)
    return best if best and (scores[best] or len(scores) == 1) else None


def evidence(line: str) -> str:
    """A log line fit to show: without colours, prefixes, control characters or secrets, and not too long."""
    text = "".join(filter(str.isprintable, " ".join(redact(_split(line)[1]).split())))
    return text if len(text) <= _LONGEST_EVIDENCE else text[: _LONGEST_EVIDENCE - 3] + "..."


def _split(raw: str) -> tuple[str, str]:
    """A line's level, if it has one, and its message."""
    line = _ESCAPE.sub("", raw[:_LONGEST_LINE]).lstrip("\ufeff")
    start = prefix.end() if (prefix := _PREFIX.match(line)) else 0
    text = line[start:].rstrip()
    level = _LEVEL.search(line, 0, start) or (None if _EXCEPTION.match(text) else _LEVEL.search(text, 0, 200))
    return level[level.lastindex or 0].upper() if level else "", text


def _distinct_lines(log: str) -> Iterator[_Line]:
    """A long log is a few lines over and over, with other times and ids. Only the first of each is read."""
    seen = set()
    for number, raw in enumerate(log.splitlines()):
        if (key := hash(raw[:_LONGEST_EVIDENCE].translate(_COUNTERS))) not in seen:
            seen.add(key)
            if len(seen) > _READ_IN_FULL and not any(map(raw[:_LONGEST_LINE].lower().__contains__, _ALARMING)):
                continue
            level, text = _split(raw)
            if text and (_EXCEPTION.match(text) or not _QUOTED.search(text, 0, _LONGEST_EVIDENCE)):
                yield _Line(number, level, text)


def _match(lines: list[_Line], engines: list[Engine]) -> dict[_Line, _Kind]:
    first = {kind.cause: kind for kind in reversed(_KINDS)}
    patterns = [(first[cause], f"(?i){own}") for engine in engines for cause, own in engine.faults.items()]
    patterns += [(kind, wording) for kind in _KINDS for wording in kind.wordings.split(" | ")]
    loud = [line for line in lines if line.level not in ("DEBUG", "INFO")]
    everything, complaints = (
        (part, "\n".join(["", *(line.text.lower() for line in part), ""])) for part in (lines, loud)
    )
    matched: dict[_Line, _Kind] = {}
    for kind, pattern in patterns:
        part, text = everything if kind.rank == "notice" else complaints
        index, position = -1, 0
        for match in re.finditer(pattern, text):
            index += text.count("\n", position, match.start() + 1)
            position = match.start() + 1
            matched.setdefault(part[index], kind)
    return matched


def _unknown_error(lines: list[_Line], only_exceptions: bool) -> _Line | None:
    """The first exception that is not merely passing on another; failing that, any sign of an error."""
    errors: list[tuple[bool, bool, int, _Line]] = []
    for line in lines:
        if _STOPPING.search(line.text) and not errors:
            return None  # Processes that are told to stop complain of each other's absence.
        if line.level not in ("DEBUG", "INFO", "WARNING") and not _LEAVING.search(line.text):
            thrown, wrapper = bool(_EXCEPTION.match(line.text)), bool(_WRAPPER.search(line.text))
            if thrown and not wrapper:
                return line
            if thrown or line.level or line.text.startswith(("Traceback", "Received sigquit")):
                errors.append((not thrown, wrapper, line.number, line))
    return min(errors)[-1] if errors and not only_exceptions else None


def _flag_names(engine: Engine | None) -> dict[str, str]:
    flags = {**engine.roles, "context": engine.context_flag, "port": engine.port_flag} if engine else {}
    return _PLAIN_NAMES | {role: f"--{flag}" for role, flag in flags.items()}
