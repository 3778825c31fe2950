"""What `run` would refuse of the user's knobs, as far as a plan can tell, since the engine may not be installed."""

from contextlib import suppress
from difflib import get_close_matches

from autotune.engines.help import Flags, check
from autotune.engines.locate import find
from autotune.engines.space import Space
from autotune.engines.space.build import built_in
from autotune.errors import AutotuneError, InputError
from autotune.records import CHECKPOINT, IMAGE, Value
from autotune.search.domain import Domain
from autotune.spec.space import ENV
from autotune.study.prepare.request import Request

# Nearer than any two real flags that begin alike, such as data-parallel-size and data-parallel-size-local.
_A_SLIP = 0.9


def refuse_as_run_would(request: Request, domain: Domain, real_text: bool, ask_the_engine: bool) -> list[str]:
    """Raises `InputError`, or gives notes on the knobs that nothing could check."""
    spaces = domain.spaces.values()
    if not real_text and any(space.engine.shape(space.fixed, space.setting).speculative for space in spaces):
        raise InputError("Speculation cannot be judged on random tokens. Give --workload a file of real prompts.")
    return [note for space in spaces for note in _check_knobs(request, space, ask_the_engine)]


def _check_knobs(request: Request, space: Space, ask_the_engine: bool) -> list[str]:
    """An engine takes many seconds to list its flags, so it is asked only about what its adapter does not know."""
    engine, known = space.engine, _known(space)
    settings = [(name, value) for name, value in space.fixed.items() if (space.own or {}).get(name, ...) != value]
    settings += [
        setting
        for name in sorted(space.added - {CHECKPOINT, IMAGE})
        for value in space.knobs[name].values
        for setting in space.knobs[name].sets(name, value).items()
    ]
    doubtful = [(name, value) for name, value in settings if not _is_known(name, value, known)]
    if not doubtful:
        return []
    flags: Flags | None = None
    with suppress(AutotuneError):
        flags = find(engine, request.paths[engine.name]).flags if ask_the_engine else None
    for name, value in doubtful:
        if flags is not None:
            check(flags, engine.name, name, value)
        elif name not in known and (meant := get_close_matches(name, known, n=1, cutoff=_A_SLIP)):
            raise InputError(f"{engine.name} has no flag --{name}. Did you mean {meant[0]}?")
    unchecked = ", ".join(dict.fromkeys(f"{name}={value}" if name in known else name for name, value in doubtful))
    note = (
        f"Not checked, since this {engine.name} cannot be asked here: {unchecked}. `run` refuses what its help lacks."
    )
    return [] if flags is not None else [note]


def _known(space: Space) -> dict[str, list[Value]]:
    """The flags that the adapter knows, each with the values that it has seen."""
    engine = space.engine
    known: dict[str, list[Value]] = {name: [] for name in (engine.context_flag, *engine.aliases.values())}
    known |= {name: [value] for name, value in engine.defaults(space.setting).items()}
    for name, knob in (built_in(engine) | engine.offers(space.setting)).items():
        for member, values in knob.settings(name).items():
            known[member] = [*known.get(member, []), *values]
    return known


def _is_known(name: str, value: Value, known: dict[str, list[Value]]) -> bool:
    if name.startswith(ENV) or (name in known and (value is None or value in known[name])):
        return True
    takes_numbers = not any(isinstance(each, bool | str) for each in known.get(name, [""]))
    return takes_numbers and type(value) in (int, float)
