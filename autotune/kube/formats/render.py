"""From the user's YAML to plain Kubernetes objects."""

from autotune.errors import InputError
from autotune.kube.formats import helm, kserve, kustomize, production_stack
from autotune.kube.formats.data import dump, load
from autotune.kube.formats.refusals import refuse_known
from autotune.spec.deployed.nodes import YamlNode, documents
from autotune.spec.deployed.site import FileReading


def rendered(reading: FileReading, part: str) -> list[YamlNode]:
    """The documents to read, which are the file's own if it needs no rendering. Sets the reading's kind if it does."""
    try:
        return _rendered(reading, part)
    except (AttributeError, LookupError, TypeError, ValueError, StopIteration) as error:
        raise InputError(
            f"It does not have the form that {reading.kind} expects ({error!r:.200}). Check it against its schema."
        ) from None


def _rendered(reading: FileReading, part: str) -> list[YamlNode]:
    roots = documents(reading.source)
    if reading.file and reading.file.name in kustomize.NAMES:
        reading.kind, reading.output = "kustomize", kustomize.render(reading)
    else:
        refuse_known(roots, part)
        if chart := helm.chart_of(reading):
            reading.kind, reading.output = "helm", helm.render(chart, reading.source)
        elif roots and roots[0]["servingEngineSpec"]:
            reading.kind = "helm"
            reading.output = dump(production_stack.render(load(reading.source)[0]))
            reading.notes.append(production_stack.NOTE)
    if reading.output is not None:
        refuse_known(roots := documents(reading.output), part)
    if any(
        each["kind"].value in (*kserve.SERVICES, *kserve.SHARED) for root in roots for each in (root, *root["items"])
    ):
        is_plain = reading.output is None
        folder = reading.file.parent if reading.file and is_plain else None
        reading.kind = "kserve" if is_plain else reading.kind
        roots = documents(dump(kserve.render(reading.output or reading.source, folder, reading.notes)))
    return roots
