"""The deployment that the doctor is asked about, and the study that would settle the question."""

import shlex
from contextlib import suppress
from dataclasses import dataclass, field

from autotune.doctor.case import Case
from autotune.doctor.log import read_launch
from autotune.engines import DEFAULT_ENGINE, ENGINES, engine_named, engine_of
from autotune.engines.base import Engine, Setting
from autotune.engines.faults import guess_engine
from autotune.engines.log_lines import Log
from autotune.errors import InputError
from autotune.records import Knobs
from autotune.secrets import redact, shell_line, shell_word
from autotune.sizing.cards import guessed_card
from autotune.sizing.hardware import Machine
from autotune.sizing.model import read_model
from autotune.spec.command import knobs_to_argv
from autotune.spec.deployed.read import read_deployed
from autotune.spec.deployed.record import Deployed

# With no GPU at hand and none named, a command is taken to be meant for some recent one. Nothing is sized on it.
SOME_GPU = guessed_card("an unnamed GPU", 80, 9.0)


@dataclass
class Subject:
    """The deployment in question. What the user says wins over the command, and that over the server and the log."""

    engine: Engine
    model: str | None = None
    revision: str | None = None
    version: str | None = None
    knobs: Knobs = field(default_factory=dict)
    # The model as the command names it, which --model may replace by a folder with its config.
    served: str | None = None
    executable: str | None = None
    environment: dict[str, str] = field(default_factory=dict)
    driver: str | None = None
    on_cpu: bool = False
    deployed: Deployed | None = None


def understand(command: str | None, log: Log, asked: Engine | None, pinned: Knobs) -> Subject:
    deployed = read_deployed(command) if command is not None else None
    typed = deployed and deployed.parsed
    engine = engine_of(typed) if typed else asked or guess_engine(log, ENGINES.values()) or ENGINES[DEFAULT_ENGINE]
    if asked and asked is not engine:
        raise InputError(f"The command starts {engine.name}, but --engine is {asked.name}. Leave --engine out.")
    launch = read_launch(log.ends, engine)
    subject = Subject(engine, launch.model, None, launch.version, driver=launch.driver, on_cpu=launch.on_cpu)
    with suppress(InputError):  # The values in a log may be the very ones that the engine refused.
        setting = Setting(read_model({}), SOME_GPU, engine.version)
        engine.memory(launch.knobs, setting)
        subject.knobs = launch.knobs
    if typed:
        invocation = engine.understand(typed)
        subject.model, subject.revision = invocation.model or launch.model, invocation.revision
        subject.knobs, subject.executable = invocation.knobs, invocation.executable
        subject.environment, subject.deployed = typed.environment, deployed
    subject.served = subject.model
    for name, value in pinned.items():
        *owners, knob = name.split(":")
        if all(engine_named(owner) is engine for owner in owners if owner != "env"):
            if "env" in owners:
                subject.environment = subject.environment | {knob: str(value)}
            else:
                subject.knobs[engine.aliases.get(knob, knob)] = value
    return subject


def title(subject: Subject, case: Case, machine: Machine | None) -> str:
    card = case.setting.card
    if not subject.model:
        if machine is None:
            return ""
        gpus = f"{len(machine.gpus)} x {machine.gpus[0].name}, driver {machine.driver}" if machine.gpus else "no GPU"
        return f"This machine: {gpus}, {len(machine.cores)} cores, {machine.ram_gib:.0f} GiB of RAM"
    device = "the CPU" if card.is_cpu else card.name if card is SOME_GPU else f"{case.shape.gpus} x {card.name}"
    engine = " ".join(filter(None, (subject.engine.name, subject.version)))
    return f"{subject.served or subject.model} with {engine} on {device}"


def study_for(subject: Subject, case: Case, load: dict[str, int | None], for_target: bool, for_repeats: bool) -> str:
    engine, model = subject.engine, subject.served or subject.model or ""
    flags: Knobs = {"model": model, "revision": subject.revision, "gpus": case.gpus}
    flags |= {"engine": None if engine.name == DEFAULT_ENGINE else engine.name} | load
    if for_repeats and case.names("prefix_cache") and not load["input-tokens"]:
        flags["workload"] = "rag"  # A prefix cache can help only prompts that share a beginning.
    if for_target or load["concurrency"]:
        flags |= {"concurrency": load["concurrency"] or 1, "objective": "latency"}
    if subject.deployed and subject.deployed.file and not case.fit.ruled_out:
        flags["baseline"] = subject.deployed.given
    elif subject.knobs and not case.fit.ruled_out:
        named = [f"--{engine.model_flag}", model] if engine.model_flag else [model]
        words = [subject.executable or engine.name, *engine.subcommand, *named, *knobs_to_argv(subject.knobs)]
        assignments = [f"{name}={shell_word(value)}" for name, value in subject.environment.items()]
        flags["baseline"] = " ".join([*assignments, shell_line(words)])
        flags["image"] = subject.deployed.image if subject.deployed else None
    return redact(shlex.join(["autotune", "run", *knobs_to_argv(flags)]))
