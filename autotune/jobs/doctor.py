"""`autotune doctor`: gathers the evidence that was given, and has it explained."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

from autotune.doctor import host
from autotune.doctor.case import Case
from autotune.doctor.diagnosis import Diagnosis, worst_first
from autotune.doctor.launch import flag_findings, memory_table, start_findings
from autotune.doctor.log import load_findings, log_findings
from autotune.doctor.slow_paths import slow_paths, wrong_load
from autotune.doctor.speed import observed_findings, repeat_findings, target_findings
from autotune.doctor.subject import SOME_GPU, Subject, study_for, title, understand
from autotune.engines import ENGINES, engine_named
from autotune.engines.base import Setting
from autotune.engines.faults import guess_engine, read_faults
from autotune.engines.help import complaint
from autotune.engines.locate import Found, find, find_executable, python_of, with_toolchain
from autotune.engines.log_lines import Log, digest
from autotune.engines.unsupported import unsupported
from autotune.errors import AutotuneError, InputError
from autotune.jobs.understood import announce
from autotune.measure.client.endpoint import discover, one_stream_tok_per_s
from autotune.measure.client.telemetry import scrape
from autotune.measure.runtime.device import measure_device
from autotune.records import Finding, Telemetry
from autotune.secrets import redact
from autotune.sizing import hub
from autotune.sizing.cards import Card, card_of_type, cpu_card
from autotune.sizing.hardware import Machine, read_gpus, survey
from autotune.sizing.model import Model, read_model
from autotune.spec.files import open_text
from autotune.spec.space import parse_pins

_SOME_CPU = cpu_card(64, 1)


def doctor(
    *,
    command: str | None = None,
    log: Path | None = None,
    url: str | None = None,
    observed_tok_per_s: float | None = None,
    target_tok_per_s: float | None = None,
    model: str | None = None,
    revision: str | None = None,
    gpus: int | None = None,
    gpu_type: str | None = None,
    engine: str | None = None,
    engine_version: str | None = None,
    pins: Sequence[str] = (),
    input_tokens: int | None = None,
    output_tokens: int | None = None,
    concurrency: int | None = None,
    gpu_use: float | None = None,
    speed_ups: Sequence[float] = (),
    probe_device: bool = True,
) -> Diagnosis:
    load = {"input-tokens": input_tokens, "output-tokens": output_tokens, "concurrency": concurrency}
    speeds = {"observed-tok-per-s": observed_tok_per_s, "target-tok-per-s": target_tok_per_s}
    _check_numbers([*load.items(), *speeds.items(), *(("speed-up", ratio) for ratio in speed_ups)], gpus, gpu_use)
    is_foreign = unsupported({}, [gpu_type or ""], is_here=False)
    card = card_of_type(gpu_type) if gpu_type and not is_foreign else None
    logged = _read_log(log) if log else digest("")
    asked = engine_named(engine.strip().lower()) if engine else None
    pinned = parse_pins(list(pins))
    subject = understand(command, logged, asked, pinned)
    if subject.deployed and (subject.deployed.file or subject.deployed.notes or subject.deployed.image):
        announce(subject.deployed)
    subject.model, subject.revision = model or subject.model, revision or subject.revision

    writers = [subject.engine] if asked or command else list(ENGINES.values())
    told = read_faults(logged, writers)
    # Advice on speed would only distract from a crash.
    crashed = any(fault.severity == "error" for fault in told)
    told += [] if crashed else log_findings(logged, guess_engine(logged, writers), subject.on_cpu or gpus == 0)
    # A log on its own, a named card or a remote server may belong to any machine.
    only_log = log is not None and not (command or url or model or observed_tok_per_s or target_tok_per_s)
    machine = None if gpu_type or only_log or (url and not _is_local(url)) else _survey(subject, told)
    if url:
        observed_tok_per_s, concurrency = _visit(url, subject, told, observed_tok_per_s, concurrency)
        subject.on_cpu |= machine is not None and not machine.gpus
    installed = None
    image = subject.deployed.image if subject.deployed else None  # What is installed here says nothing of an image.
    engine_version = engine_version or subject.engine.version_in(image)
    if not engine_version and not image and (command or (machine and machine.gpus)):
        with suppress(AutotuneError):
            installed = find(subject.engine, subject.executable)
    subject.version = engine_version or subject.version or (installed.installed.version if installed else None)

    card = card or _card(machine, subject.on_cpu or gpus == 0)
    forgiving = bool(command or log or url or observed_tok_per_s or speed_ups)
    config = _describe(subject, told, forgiving) if card.known or not only_log else None
    setting = Setting(config or read_model({}), card, subject.version or subject.engine.version)
    available = gpus or (len(machine.gpus) if machine else None) or None
    case = Case(
        subject.engine,
        subject.knobs,
        setting,
        available,
        input_tokens,
        output_tokens,
        concurrency,
        bool(subject.version),
    )
    case = _assume_split(case, all_gpus=bool(gpus)) if not (command or log) else case

    speed = [*observed_findings(case, observed_tok_per_s, gpu_use)] if observed_tok_per_s else []
    slow = any(finding.severity != "note" for finding in speed)
    speed += target_findings(case, target_tok_per_s) if target_tok_per_s else []
    if (observed_tok_per_s or target_tok_per_s) and not case.sized and not card.is_cpu:
        remedy = "Give --model its hub id or folder." if card.known else "Give --gpu-type, or run this beside the GPU."
        evidence = "To judge a speed, autotune must know the model and the GPU."
        speed.append(Finding("no_ceiling", evidence, remedy, "note"))
    launch = [*_refused_flags(subject, installed)] if command and not log else []
    if not crashed and (subject.knobs or (subject.model and not url)):
        launch += flag_findings(case, slow)
        # A server that logs, answers or has a speed has shown that it starts.
        launch += [] if log or url or observed_tok_per_s else start_findings(case)

    environment = {**({} if only_log else os.environ), **subject.environment}
    gpu_name = gpu_type or (machine.gpus[0].name if machine and machine.gpus else "")
    driver = subject.driver or (machine and machine.driver) or environment.get("NVIDIA_DRIVER_VERSION")
    around = [*host.suspects(environment, gpu_name, driver, slow)]
    around += host.quota_findings(subject.deployed, subject.environment, bool(observed_tok_per_s))
    if machine:
        around += _examine(machine, subject, installed, probe_device, bool(url or log or observed_tok_per_s))

    sized, name = case.sized, subject.served or subject.model
    detours = [] if crashed else [*slow_paths(case, name, environment, slow)]
    detours += [] if crashed else wrong_load(case, bool(observed_tok_per_s or target_tok_per_s))
    # The estimate allows for some slow flags, and a speed that meets it then is no sign of health.
    if detours or any(map(_is_slowing, [*told, *launch, *around])):
        speed = [finding for finding in speed if finding.cause != "normal_speed"]
    beyond = unsupported(subject.knobs, [gpu_type or "", image or ""], machine is not None and gpus != 0)
    findings = worst_first(filter(None, [beyond]), told, speed, repeat_findings(speed_ups), [*launch, *detours], around)
    ceiling = case.ceiling_tok_per_s if sized else None
    beyond_tuning = any(finding.cause in ("environment", "unsupported_setup") for finding in findings)
    settle = name and not beyond_tuning and (target_tok_per_s or any(map(_needs_study, findings)))
    without = ", without --gpu-type" if gpu_type else ""
    lacks = {
        "The engine's flags and variables: add --command.": not (command or subject.knobs),
        "The engine's own warnings: add --log.": not log,
        "Its queue, its KV cache and the load that it really gets: add --url.": not url,
        f"Its GPUs and its host: run the doctor on that machine{without}.": machine is None,
        "What the requests ask for (JSON schemas, logprobs, images), and any gateway in front.": True,
    }
    return Diagnosis(
        findings,
        redact(title(subject, case, machine)),
        observed_tok_per_s,
        case.expected_tok_per_s if sized and not case.fit.ruled_out else None,
        ceiling,
        observed_tok_per_s / ceiling if observed_tok_per_s and ceiling else None,
        memory_table(case) if sized else {},
        study_for(subject, case, load, bool(target_tok_per_s), bool(speed_ups)) if settle else None,
        [] if crashed else [what for what, is_lacking in lacks.items() if is_lacking],
    )


def _check_numbers(positive: list[tuple[str, float | None]], gpus: int | None, gpu_use: float | None) -> None:
    for name, value in positive:
        if value is not None and not (math.isfinite(value) and 1e-9 < value < 1e9):
            raise InputError(f"--{name} cannot be {value}. Give a positive number under a billion.")
    if gpus is not None and not 0 <= gpus <= 4096:
        raise InputError(f"--gpus cannot be {gpus}. Give a count of GPUs, or 0 for the CPU.")
    if gpu_use is not None and not 0 <= gpu_use <= 100:
        raise InputError(f"--gpu-use cannot be {gpu_use}. Give a percentage from 0 to 100.")


def _read_log(path: Path) -> Log:
    with open_text(path, "log", errors="replace") as file:
        log = digest(file)
    if not (log.lines or log.ends.strip()):
        raise InputError(f"The log {path} is empty. Save both of the engine's streams, as in `> engine.log 2>&1`.")
    return log


def _is_local(url: str) -> bool:
    with suppress(ValueError):
        return urlsplit(url if "//" in url else f"//{url}").hostname in ("localhost", "127.0.0.1", "::1", "0.0.0.0")
    return False


def _survey(subject: Subject, findings: list[Finding]) -> Machine | None:
    try:
        return survey({**os.environ, **subject.environment})
    except AutotuneError as error:
        evidence, _, remedy = str(error).partition(". ")
        findings.append(Finding("driver_mismatch" if "mismatch" in evidence else "no_gpu", f"{evidence}.", remedy))
        return None


def _visit(
    url: str, subject: Subject, findings: list[Finding], observed: float | None, concurrency: int | None
) -> tuple[float | None, int | None]:
    """Reads a server's metrics and times one stream. Gives that speed, and the load at which it was seen."""
    try:
        endpoint = discover(url)
        if not subject.executable and not subject.knobs:
            subject.engine = ENGINES[endpoint.engine]
        subject.model = subject.model or endpoint.model
        # The metrics come first, so that they do not count the doctor's own request.
        counts = scrape(endpoint.url, subject.engine, endpoint.api_key)
        findings += load_findings(msgspec.convert(counts, Telemetry), subject.engine)
        if observed:
            return observed, concurrency
        others = round(counts.get("running", 0))
        return one_stream_tok_per_s(endpoint), others + 1 if others else None
    except InputError:
        raise
    except AutotuneError as error:
        findings.append(Finding("no_answer", str(error), "If the server is yours, give its log with --log."))
        return observed, concurrency


def _card(machine: Machine | None, on_cpu: bool) -> Card:
    if on_cpu:
        return machine.card(None) if machine else _SOME_CPU
    return machine.card(machine.gpus[0]) if machine and machine.gpus else SOME_GPU


def _describe(subject: Subject, findings: list[Finding], forgiving: bool) -> Model | None:
    try:
        return hub.describe(hub.locate(subject.model, subject.revision)) if subject.model else None
    except AutotuneError as error:
        if not forgiving:
            raise
        remedy = "For estimates of memory and speed, give --model a folder that holds its config.json."
        findings.append(Finding("model_unknown", str(error), remedy, "note"))
        return None


def _assume_split(case: Case, all_gpus: bool) -> Case:
    """Without a command, the model is spread over the GPUs that the user counted, or else over as few as it needs."""
    if case.names("tp") or not case.sized:
        return case
    sizes = case.tp_sizes() or [1 << ((case.gpus or 1).bit_length() - 1)]
    return replace(case, assumed={case.engine.roles["tp"]: sizes[-1] if all_gpus else sizes[0]})


def _refused_flags(subject: Subject, installed: Found | None) -> Iterator[Finding]:
    for name, value in subject.knobs.items():
        if installed and (problem := complaint(installed.flags, name, value)):
            seen, _, remedy = problem.partition(". ")
            yield Finding("bad_flag", f"{subject.engine.name} {installed.installed.version} {seen}.", remedy)


def _examine(
    machine: Machine, subject: Subject, installed: Found | None, probe_device: bool, serving: bool
) -> Iterator[Finding]:
    readings = read_gpus([gpu.nvml_id for gpu in machine.gpus])
    installed = with_toolchain(installed, {**os.environ, **subject.environment}) if installed else None
    yield from host.machine_findings(machine, readings, installed, serving)
    idle = [gpu for gpu in machine.gpus if not gpu.busy]
    if not (probe_device and idle):
        return
    found = [find_executable(subject.engine, subject.executable, os.environ)]
    found += [find_executable(engine, None, os.environ) for engine in ENGINES.values()]
    python = next(filter(None, (python_of(executable) for executable in found if executable)), None)
    if python is None:
        remedy = f"Run `autotune engine install {subject.engine.name}`."
        yield Finding("device_untimed", "Timing the GPUs needs an engine's torch, and none was found.", remedy, "note")
        return
    for gpu in idle:
        try:
            yield host.device_finding(gpu, machine.card(gpu), measure_device(python, gpu))
        except AutotuneError as error:
            unknown = Finding("device_untimed", str(error), "Check that this torch can use the GPU.", "warning")
            known = [fault for fault in read_faults(str(error), [subject.engine]) if fault.cause != "unknown"]
            yield known[0] if known else unknown
            return


def _is_slowing(finding: Finding) -> bool:
    mild = ("pipeline_parallel", "slow_path", "weight_only_quantization", "untuned_kernels", "no_overlap")
    return finding.severity != "note" or finding.cause in mild


def _needs_study(finding: Finding) -> bool:
    return finding.cause in ("noise", "eager_mode", "far_below_ceiling") or (
        finding.basis == "suspected" and finding.severity == "warning"
    )
