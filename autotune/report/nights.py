"""What a night leaves for people and for monitoring."""

import re
from collections.abc import Callable
from datetime import datetime

from prometheus_client import CollectorRegistry, Gauge, generate_latest

from autotune.report import trend_page
from autotune.report.words import MISSING, figure
from autotune.store.history import Night

_METRICS: dict[str, tuple[str, Callable[[Night], float | None]]] = {
    "champion_output_tokens_per_second": ("The champion's throughput, as last measured.", lambda n: n.output_tok_per_s),
    "new_champion": ("1 if the last night crowned a champion.", lambda n: n.status.endswith("_champion")),
    "regression": ("1 if the champion got slower.", lambda n: n.status == "regression"),
    "champion_not_deployed": ("1 if the job's baseline is not the champion.", lambda n: bool(n.not_deployed)),
    "failed": ("1 if the job did not run to its end.", lambda n: n.status in ("failed", "skipped")),
    "notification_failed": ("1 if the webhook or the command failed.", lambda n: bool(n.not_notified)),
    "gpu_seconds": ("GPU time that the job took.", lambda n: 60 * n.gpu_minutes),
    "last_run_timestamp_seconds": ("When the job last began.", lambda n: datetime.fromisoformat(n.time).timestamp()),
}


def night_files(histories: dict[str, list[Night]]) -> dict[str, str]:
    last = [nights[-1] for nights in histories.values() if nights]
    points: dict[str, list[tuple[str, float | None, str]]] = {
        job: [(each.time, each.output_tok_per_s, each.status) for each in nights] for job, nights in histories.items()
    }
    units = {night.job: night.unit for nights in histories.values() for night in nights if night.output_tok_per_s}
    return {"summary.md": _summary(last), "trend.html": trend_page(points, units), "autotune.prom": _metrics(last)}


def _summary(nights: list[Night]) -> str:
    lines = [
        "# Nightly tuning",
        "",
        "| Job | Status | Champion's speed | GPU-minutes | Detail |",
        "|---|---|--:|--:|---|",
    ]
    for night in nights:
        cells = [
            night.job,
            night.status.replace("_", " "),
            f"{figure(night.output_tok_per_s)} {night.unit}" if night.output_tok_per_s else MISSING,
            figure(night.gpu_minutes),
            " ".join(night.facts),
        ]
        lines.append(
            "| " + " | ".join(re.sub(r"([\\`*_\[\]<>|&~])", r"\\\1", " ".join(cell.split())) for cell in cells) + " |"
        )
    return "\n".join([*lines, "", f"Last job begun at {max((night.time for night in nights), default='')}.", ""])


def _metrics(nights: list[Night]) -> str:
    registry = CollectorRegistry()
    for name, (text, value_of) in _METRICS.items():
        # Prometheus sets a label named `job` itself.
        gauge = Gauge(f"autotune_{name}", text, ["name"], registry=registry)
        for night in nights:
            if (value := value_of(night)) is not None:
                gauge.labels(night.job).set(value)
    return generate_latest(registry).decode()
