"""The champions of nightly jobs over time. Drawn as plain SVG, so the page takes kilobytes."""

from dataclasses import dataclass
from datetime import datetime

from autotune.report.pages import HTML


@dataclass(frozen=True)
class NightMark:
    time: str
    output_tok_per_s: float | None
    status: str
    # Percentages of the chart, from its top left. A night without a figure lies on the axis.
    x: float
    y: float


def trend_page(jobs: dict[str, list[tuple[str, float | None, str]]], units: dict[str, str] | None = None) -> str:
    """Each job has points of an ISO time, its champion's speed (by default in tokens/s), and that night's status."""
    nights = {name: _nights(points) for name, points in jobs.items()}
    return HTML.get_template("trend.html").render(jobs=nights, units=units or {})


def _nights(points: list[tuple[str, float | None, str]]) -> list[NightMark]:
    seconds = {time: datetime.fromisoformat(time).timestamp() for time, _, _ in points}
    first, last = min(seconds.values(), default=0), max(seconds.values(), default=0)
    top = max((speed or 0 for _, speed, _ in points), default=0) or 1
    return [
        NightMark(
            time,
            speed,
            status,
            x=round(100 * (seconds[time] - first) / (last - first), 2) if last > first else 50,
            y=round(100 - 100 * (speed or 0) / top, 2),
        )
        for time, speed, status in sorted(points, key=lambda point: seconds[point[0]])
    ]
