"""The texts that a file might become, to make one change in what it renders."""

from collections.abc import Iterator
from contextlib import suppress

from autotune.errors import InputError
from autotune.kube.formats import helm, kserve, kustomize, production_stack
from autotune.kube.formats.data import at, load, put
from autotune.kube.formats.guesses import guesses
from autotune.spec.deployed import edits
from autotune.spec.deployed.find import find_sites
from autotune.spec.deployed.site import FileReading, Site


def ways(reading: FileReading, site: Site, change: edits.Change) -> Iterator[str]:
    """For a file of any kind, the neatest first."""
    source = reading.source
    match reading.kind:
        case "kserve":
            yield from guesses(source, change, kserve.defaults(source))
        case "helm":
            yield from _of_values(reading, change)
        case "kustomize" if reading.layer:
            yield from _of_manifest(reading, source, change)
            yield from guesses(source, change)
        case "kustomize":
            # Its own `replicas` and `images` come after any patch.
            yield from guesses(source, change) if change.what in ("replicas", "image") else ()
            for after in _of_manifest(reading, reading.output or "", change):
                with suppress(InputError):
                    yield kustomize.patched(source, reading.output or "", after)
        case _:
            yield from edits.ways(source, site, change)


def _of_manifest(reading: FileReading, text: str, change: edits.Change) -> Iterator[str]:
    """For any engine in it."""
    plain = FileReading(text, reading.ambient)
    with suppress(InputError):
        for site in find_sites(plain):
            yield from ways(plain, site, change)


def _of_values(reading: FileReading, change: edits.Change) -> Iterator[str]:
    source = reading.source if any(load(reading.source)) else f"{reading.source.rstrip()}\n{{}}\n".lstrip()
    values, chart = load(source)[0], helm.chart_of(reading)
    if not values.get("servingEngineSpec"):
        yield from guesses(source, change, [((0,), helm.defaults(chart or ""))])
        return
    defaults = list(production_stack.defaults(values))
    yield from guesses(source, change, defaults)
    # That chart turns prefix caching off as soon as there is a vllmConfig that does not name it.
    for address, keys in defaults:
        if not at(values["servingEngineSpec"]["modelSpec"][address[-1]], "vllmConfig"):
            caching = put(source, (*address, "vllmConfig", "enablePrefixCaching"), True)
            yield from guesses(caching, change, [(address, keys)])
