"""Values for any Helm chart."""

from autotune.kube.formats.data import Object, load
from autotune.kube.formats.tools import output_of
from autotune.spec.deployed.site import FileReading


def chart_of(reading: FileReading) -> str | None:
    """The one that was named, or the one in whose folder the values lie."""
    file = reading.file
    is_its_own = file and file.name.startswith("values") and file.with_name("Chart.yaml").exists()
    return reading.chart or (str(file.parent) if file and is_its_own else None)


def render(chart: str, values: str) -> str:
    return output_of("helm", "template", "--skip-tests", "--values", "-", "--", "release", chart, text=values)


def defaults(chart: str) -> Object:
    return next(filter(None, load(output_of("helm", "show", "values", "--", chart))), {})
