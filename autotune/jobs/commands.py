"""The commands that a plan recommends."""

import shlex
from collections.abc import Sequence

from autotune.engines.launch import render
from autotune.engines.releases import program
from autotune.records import CHECKPOINT, IMAGE, Installed
from autotune.search.domain import Candidate, Domain
from autotune.secrets import reference, shell_line, shell_word, variable_for
from autotune.sizing.cards import Card, price_of
from autotune.spec.command import flags_to_knobs, knobs_to_argv
from autotune.spec.study import StudySpec
from autotune.study.prepare.request import Request


def launch_command(request: Request, domain: Domain, candidate: Candidate) -> str:
    """Starts one replica, in a shell."""
    config, spec = candidate.config, request.spec
    space = domain.spaces[config.engine]
    engine, flags = space.engine, space.flags_of(config)
    flags = {name: value for name, value in flags.items() if name not in (CHECKPOINT, IMAGE)}
    flags = ({engine.served_name_flag: spec.model} if config.checkpoint else {}) | flags
    installed = Installed(engine.name, "", environment=request.own_environment if engine is request.engines[0] else {})
    model, revision = (config.checkpoint, None) if config.checkpoint else (spec.model, request.revision)
    launch = render(engine.name, flags, model, revision, installed)
    arguments = launch.argv(engine.name)[1 + len(engine.subcommand) :]
    withheld: list[str] = []
    if spec.deployed and engine is request.engines[0]:
        # It takes the baseline's place, so it listens where that does, and does not start without the same secrets.
        own = spec.deployed.parsed
        typed = flags_to_knobs(own.flags, engine.aliases)
        address = {name: typed[name] for name in (engine.host_flag, engine.port_flag) if name in typed}
        arguments = [*arguments[: arguments.index(f"--{engine.host_flag}")], *knobs_to_argv(address)]
        arguments += [word for name in own.withheld if name[0] == "-" for word in (name, reference(variable_for(name)))]
        withheld = [f'{name}="${{{name}:?}}"' for name in own.withheld if name[0] != "-"]
    variables = [f"{name}={shell_word(value)}" for name, value in launch.environment.items()]
    return " ".join([*variables, *withheld, shell_line([*program(space), *arguments])])


def run_command(spec: StudySpec, words: Sequence[str], limits: str, spelling: str, card: Card, gpus: int) -> str:
    """The study on one card. A fleet was planned for these limits, so its study may not derive others."""
    chosen = {
        "--slo": limits if spec.demand and not spec.slo else None,
        "--gpu-type": spelling if spec.gpu_type else None,
        "--gpus": str(gpus),
        "--gpu-price": f"{price:g}" if (price := price_of(card.name, spec.gpu_price)) else None,
    }
    added = [word for flag, value in chosen.items() if value for word in (flag, value)]
    return shlex.join(["autotune", "run", *words, *added])
