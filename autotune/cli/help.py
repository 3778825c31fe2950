"""Help as plain text, so that an example can be copied: the examples first, and then the common options."""

import inspect
from collections import defaultdict
from typing import Any

from typer.core import TyperArgument, TyperCommand, TyperOption

COMMON = "Common options"


class CliCommand(TyperCommand):
    """The options that a command's examples use are its common ones."""

    def format_help(self, ctx: Any, formatter: Any) -> None:
        formatter.write(f"{self.description}\n\n")
        self.format_usage(ctx, formatter)
        for title, rows in self.sections().items():
            with formatter.section(title):
                formatter.write_dl(rows)

    @property
    def description(self) -> str:
        return inspect.cleandoc(self.help or "")

    def sections(self) -> dict[str, list[tuple[str, str]]]:
        """Each argument and option as it is typed, with its meaning."""
        sections: dict[str, list[tuple[str, str]]] = defaultdict(list, {"Arguments": [], COMMON: []})
        for each in self.params:
            if isinstance(each, TyperArgument):
                sections["Arguments"].append((each.metavar or str(each.name).upper(), each.help or ""))
            elif isinstance(each, TyperOption):
                is_common = {*each.opts, *each.secondary_opts} & set(self.description.split())
                sections[COMMON if is_common else each.rich_help_panel or "More options"].append(_row(each))
        return {title: rows for title, rows in sections.items() if rows}


def _row(option: TyperOption) -> tuple[str, str]:
    if option.is_flag:
        return ", ".join(option.secondary_opts or option.opts), option.help or ""
    default = f" Default: {option.default}." if option.default is not None else ""
    return f"{', '.join(option.opts)} {option.metavar or str(option.name).upper()}", f"{option.help}{default}"
