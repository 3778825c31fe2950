"""What a night leaves for people and for monitoring."""

import re
from datetime import datetime

from prometheus_client import CollectorRegistry, Gauge, generate_latest

from autotune.report import trend_page
from autotune.report.words import MISSING, figure
from autotune.store.history import Night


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
        detail = " ".join([night.detail, *(f"Changed: {change}." for change in night.what_changed)])
        cells = [
            night.job,
            night.status.replace("_", " "),
            f"{figure(night.output_tok_per_s)} {night.unit}" if night.output_tok_per_s else MISSING,
            figure(night.gpu_minutes),
            detail,
        ]
        lines.append(
            "| " + " | ".join(re.sub(r"([\\`*_\[\]<>|&~])", r"\\\1", " ".join(cell.split())) for cell in cells) + " |"
        )
    return "\n".join([*lines, "", f"Last job begun at {max((night.time for night in nights), default='')}.", ""])


def _metrics(nights: list[Night]) -> str:
    registry = CollectorRegistry()
    figures = {
        "champion_output_tokens_per_second": "The champion's throughput, as last measured.",
        "regression": "1 if the champion got slower.",
        "failed": "1 if the job did not run to its end.",
        "gpu_seconds": "GPU time that the job took.",
        "last_run_timestamp_seconds": "When the job last began.",
    }
    # Prometheus sets a label named `job` itself.
    gauges = [Gauge(f"autotune_{name}", text, ["name"], registry=registry) for name, text in figures.items()]
    for night in nights:
        began = datetime.fromisoformat(night.time).timestamp()
        failed = night.status in ("failed", "skipped")
        values = night.output_tok_per_s, night.status == "regression", failed, 60 * night.gpu_minutes, began
        for gauge, value in zip(gauges, values, strict=True):
            if value is not None:
                gauge.labels(night.job).set(value)
    return generate_latest(registry).decode()
