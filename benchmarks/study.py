"""Wall-clock minutes from the first launch to the verdict: the product's whole study, on replayed tables.

README.md has the rules, and the referee's protocol.
"""

import argparse
import json
import os
import statistics
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(1, str(Path(__file__).resolve().parent.parent))  # So that it runs from a bare checkout.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # The matrices are small, and the studies run side by side.

import numpy as np
from problems import Problem, read, with_moved_limit
from simulation import run_study, silence
from worlds import Refereed, Replayed, Table

from autotune.records import Knobs
from autotune.store.result import Result

STRATEGIES = ("guided", "tpe", "random")
Row = dict[str, float]


def exported(problem: Problem, result: Result) -> tuple[Knobs | None, float | None]:
    winner = result.winner
    return (problem.offer(winner.knobs), winner.load_per_replica) if winner else (None, None)


def measure(content: dict[str, Any], strategy: str, options: argparse.Namespace) -> Row:
    """Means over the seeds."""
    silence()
    table = Table.of(content, flat=options.flat or options.gain != 1, gain=options.gain)
    problem, runs = table.problem, defaultdict(list)
    to_beat = table.best_of(problem.facts["baseline"])
    for seed in range(options.seed, options.seed + options.seeds):
        world = Replayed(table, np.random.default_rng([seed, *content["name"].encode()]), options.faulty, options.rough)
        result = run_study(problem.setup(seed, options.budget, strategy), world)
        seconds, (knobs, load), is_better = (
            result.manifest.spent_s,
            exported(problem, result),
            result.verdict == "better",
        )
        if options.trace:
            trace(table, result)
        runs["minutes"].append(seconds / 60)
        runs["right %"].append(100.0 * bool(knobs and load and table.is_right(knobs, load)))
        runs["better %"].append(100.0 * is_better)
        runs["slower %"].append(100.0 * bool(is_better and knobs and table.best_of(knobs) < to_beat))
    return {name: statistics.fmean(values) for name, values in runs.items()}


def trace(table: Table, result: Result) -> None:
    for launch in result.trials + result.confirmations:
        knobs = table.problem.offer(launch.config.knobs)
        probes = " ".join(
            f"{each.load:g}:{(each.tpot_ms.p50 or np.inf) / table.problem.limit_ms:.2f}" for each in launch.probes
        )
        role = launch.role if launch.live_on is None else "live"
        print(
            f"{launch.started_s:5.0f} to {launch.ended_s:4.0f} s {role:12} {list(knobs.values())!s:24} "
            f"{table.best_of(knobs) / table.best:4.0%} {probes} {launch.failure.cause if launch.failure else ''}"
        )
    knobs_, load = exported(table.problem, result)
    share = table.score(knobs_, load, 1.05) / table.best if knobs_ and load else 0
    print(f"{result.verdict} at {load}, {share:.0%} of the best. {result.outcome.reason}\n")


def report(problems: list[dict[str, Any]], options: argparse.Namespace) -> None:
    width = max(len(each["name"]) for each in problems) + 2

    def show(name: str, row: Row) -> None:
        print(f"{name:{width}}" + "".join(f"{value:10.1f}" for value in row.values()), flush=True)

    with ProcessPoolExecutor(options.jobs) as pool:
        for strategy in options.strategies:
            rows = list(pool.map(partial(measure, strategy=strategy, options=options), problems))
            print(f"{strategy:{width}}" + "".join(f"{name:>10}" for name in rows[0]))
            for content, row in zip(problems, rows, strict=True):
                show(content["name"], row)
            means = {name: statistics.fmean if "%" in name else statistics.geometric_mean for name in rows[0]}
            show(
                f"all {len(rows) * options.seeds:,} studies",
                {name: means[name]([row[name] for row in rows]) for name in means},
            )


def refereed(content: dict[str, Any], options: argparse.Namespace) -> None:
    silence()
    problem = Problem.of(content)
    result = run_study(problem.setup(options.seed, options.budget), Refereed(problem))
    knobs, load = exported(problem, result)
    verdict = {"verdict": result.verdict, "knobs": knobs, "concurrency": load and int(load)}
    print(json.dumps(verdict | {"seconds": result.manifest.spent_s}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", type=Path, nargs="+", help="problem files, or folders of them")
    parser.add_argument("--seeds", type=int, default=20, help="runs of each problem")
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--budget", default="1h")
    parser.add_argument("--strategies", nargs="+", choices=STRATEGIES, default=["guided"], help="samplers")
    parser.add_argument("--quantiles", type=float, nargs="+", help="move each limit to these quantiles of TPOT")
    parser.add_argument("--gpus", type=int, help="in place of each problem's own")
    parser.add_argument("--flat", action="store_true", help="every replica has the baseline's figures")
    parser.add_argument("--gain", type=float, default=1, help="as --flat, with this factor on all but the baseline")
    parser.add_argument("--faulty", action="store_true", help="a tenth of the launches meet a port in use or crash")
    parser.add_argument("--rough", action="store_true", help="drift, one slow GPU, and a tenth of the launches slow")
    parser.add_argument("--trace", action="store_true", help="print each launch")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes")
    parser.add_argument("--referee", action="store_true", help="run one study against stdin and stdout")
    options = parser.parse_args()
    try:
        problems = read(options.problems)
    except (OSError, ValueError) as error:
        parser.error(f"cannot read the problems: {error}")
    if any(path.is_dir() for path in options.problems):  # Measured tables vary too little for a whole study.
        problems = [each for each in problems if each["kind"] != "measured"] or problems
    if options.seeds < 1 or not problems or (options.referee and (len(problems) != 1 or "baseline" not in problems[0])):
        parser.error("give one seed or more and files that hold problems; for --referee exactly one, with a baseline")
    problems = [each | {"gpus": options.gpus or each["gpus"]} for each in problems]
    if options.quantiles:
        problems = [with_moved_limit(each, quantile) for each in problems for quantile in options.quantiles]
    refereed(problems[0], options) if options.referee else report(problems, options)


if __name__ == "__main__":
    main()
