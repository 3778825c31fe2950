"""The baseline's command against the winner's, a flag on each line."""

from dataclasses import dataclass

from autotune.export.quoting import flag_lines, printable
from autotune.export.recipe import Recipe
from autotune.export.shell import assignments
from autotune.report.words import layout, setting
from autotune.store.result import Deployment, Result


@dataclass(frozen=True)
class DiffLine:
    # "-" if only the baseline has it, "+" if only the winner, else a space.
    sign: str
    text: str
    # The value that the other side has without naming it.
    comment: str = ""

    def __str__(self) -> str:
        return f"{self.sign} {self.text}" + (f"  # {self.comment}" if self.comment else "")


def command_diff(result: Result) -> list[DiffLine]:
    """Empty unless they differ. Variables that both set alike are left out."""
    if not (result.baseline and result.winner) or result.baseline.trial == result.winner.trial:
        return []
    old, new = _lines(result, result.baseline), _lines(result, result.winner)
    same_engine = result.baseline.engine == result.winner.engine
    changes = {f"--{name}": values for name, values in result.changes.items() if same_engine}

    def line(sign: str, key: str, text: str) -> DiffLine:
        before, after = changes.get(key, (None, None))
        unnamed, words = (after, "now the default") if sign == "-" else (before, "was the default")
        is_told = key in dict(old) and key in dict(new)
        is_silent = is_told or unnamed is None or isinstance(unnamed, bool)
        return DiffLine(sign, text, "" if is_silent else f"{words}, {printable(setting(unnamed))}")

    # A line that goes stands before the one that replaces it, or else after the one that it followed.
    places, place = {key: float(at) for at, (key, _) in reversed(list(enumerate(new)))}, -1.0
    placed = []
    for key, text in old:
        place = places.get(key, place // 1 + 0.5)
        placed += [] if (key, text) in new else [(place, line("-", key, text))]
    for at, (key, text) in enumerate(new):
        if (key, text) not in old:
            placed.append((at, line("+", key, text)))
        elif not key.endswith("="):
            placed.append((at, DiffLine(" ", text)))
    return [each for _, each in sorted(placed, key=lambda pair: pair[0])]


def _lines(result: Result, deployment: Deployment) -> list[tuple[str, str]]:
    """Each with a key, which a line shares with the one that replaces it."""
    recipe = Recipe(result, deployment)
    # Every export has an address of its own, and `apply` keeps the file's.
    address = f"--{recipe.engine.host_flag} ", f"--{recipe.engine.port_flag} "
    start, *flags = (line for line in flag_lines(recipe.argv(recipe.port)) if not line.startswith(address))
    replicas = deployment.for_the_demand().replicas
    size = f"# {layout(replicas, replicas * deployment.gpus_per_replica)}"
    lines = [("layout", size)] if result.manifest.gpus > 1 or result.demand else []
    lines += [("image", f"# in the image {deployment.image}")] if deployment.image else []
    lines += [(text.partition("=")[0] + "=", text) for text in assignments(recipe)]
    lines += [("start", start), *((text.split()[0].partition("=")[0], f"  {text}") for text in flags)]
    return [(key, printable(text)) for key, text in lines]
