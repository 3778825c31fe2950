"""Fills the templates. Each format escapes every value unless a template says otherwise."""

import re
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from autotune.report import words
from autotune.report.charts import charts
from autotune.report.facts import Facts
from autotune.report.front import latency_ms
from autotune.report.trials import relaunch_rows, trial_rows
from autotune.store.result import Result


def _markdown_text(value: object) -> str:
    if isinstance(value, Markup):
        return str(value)
    text = re.sub(r"[\\`*\[\]<>|&#~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(str(value).split()))
    return re.sub(r"^(\d*)([-+.)])(?= |$|-)", r"\1\\\2", text)  # Or it would start a list.


def _fenced(text: str, language: str = "") -> Markup:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return Markup(f"{fence}{language}\n{text}\n{fence}")


def _environment(**options: Any) -> Environment:
    environment = Environment(
        loader=PackageLoader("autotune.report"),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        **options,
    )
    environment.filters |= {"figure": words.figure, "capitalised": words.capitalised, "fenced": _fenced}
    environment.filters |= {"statistic": words.statistic_name, "latency_ms": latency_ms}
    return environment


HTML = _environment(autoescape=True)
_MARKDOWN = _environment(finalize=_markdown_text)


def _context(facts: Facts) -> dict[str, Any]:
    result = facts.result
    rows = {"trials": trial_rows(result), "relaunches": relaunch_rows(result)}
    return {"result": result, "facts": facts, "score_unit": facts.measures.score_unit(result.objective), **rows}


def html_page(result: Result) -> str:
    figures = charts(facts := Facts(result))
    script = files("plotly") / "package_data" / "plotly.min.js"
    plotly = Markup(script.read_text(encoding="utf-8")) if any(figures.values()) else None
    return HTML.get_template("report.html").render(_context(facts), charts=figures, plotly=plotly)


def markdown_page(result: Result) -> str:
    return _MARKDOWN.get_template("report.md").render(_context(Facts(result)))
