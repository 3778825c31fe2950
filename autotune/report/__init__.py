"""A study, written for people: one offline page, Markdown, or a table of its trials."""

from autotune.errors import InputError, suggest
from autotune.report.pages import html_page, markdown_page
from autotune.report.trend import trend_page
from autotune.report.trials import trials_csv
from autotune.store.result import Result

__all__ = ["FORMATS", "render", "trend_page"]

FORMATS = {"html": "report.html", "markdown": "report.md", "csv": "trials.csv"}
_WRITERS = {"html": html_page, "markdown": markdown_page, "md": markdown_page, "csv": trials_csv}


def render(result: Result, format: str = "html") -> str:
    if format not in _WRITERS:
        raise InputError(f"Unknown report format {format!r}. {suggest(format, FORMATS)}")
    return _WRITERS[format](result)
