"""GPU-minutes until the search first probes a point within 5% of the best, on replayed tables.

A launch costs 90 s and a probe 30 s, each times the tensor parallel size. docs/figures.md describes the files.
"""

import argparse
import json
import statistics
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

sys.path.insert(1, str(Path(__file__).resolve().parent.parent))  # So that it runs from a bare checkout.

import numpy as np
from baselines import BASELINES
from guided import guided
from problems import Figures, Problem, Replay, Truth, read, with_moved_limit
from simulation import silence
from synthetic import choosing_seconds, synthetic_problems
from worlds import ask_referee

from autotune.records import Knobs

Row = dict[str, float]


class Referee:
    """A bench that is whoever is on stdin and stdout."""

    def launch(self, knobs: Knobs) -> bool:
        return bool(ask_referee({"launch": knobs})["started"])

    def probe(self, load: int) -> Figures:
        answer = ask_referee({"probe": load})
        figures = answer["output_tok_per_s"], answer["tpot_ms"], answer["ttft_ms"]
        return None if None in figures else figures


def measure(truth: Truth, seeds: int, baselines: list[str], trace: bool) -> Row:
    """Means over the seeds. A run that never gets near the best counts at its whole cost."""
    runs = defaultdict(list)
    for seed in range(seeds):
        bench = Replay(truth, np.random.default_rng(seed), trace)
        pick = guided(truth.problem, bench, seed)
        runs["guided"].append(bench.reached or bench.minutes)
        runs["to its stop"].append(bench.minutes)
        runs["good picks %"].append(100.0 * bool(pick and truth.is_near_best(*pick)))
        for name in baselines:
            bench = Replay(truth, np.random.default_rng(seed))
            BASELINES[name](truth.problem, bench, seed, bench.has_reached)
            runs[name].append(bench.reached or bench.minutes)
    return {"floor": truth.floor} | {name: statistics.fmean(values) for name, values in runs.items()}


def report(problems: list[dict[str, Any]], seeds: int, baselines: list[str], trace: bool) -> None:
    width = max(len(each["name"]) for each in problems) + 12
    kinds: dict[str, list[Row]] = defaultdict(list)

    def show(name: str, row: Row) -> None:
        print(f"{name:{width}}" + "".join(f"{value:14.1f}" for value in row.values()), flush=True)

    for content in problems:
        row = measure(Truth.of(content), seeds, baselines, trace)
        if not kinds:
            print(" " * width + "".join(f"{name:>14}" for name in row))
        kinds[content["kind"]].append(row)
        show(content["name"], row)
    for kind, rows in kinds.items():
        means = {name: statistics.fmean if "%" in name else statistics.geometric_mean for name in rows[0]}
        show(f"all {kind}", {name: mean([row[name] for row in rows]) for name, mean in means.items()})


def main() -> None:
    silence()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", type=Path, nargs="*", help="problem files, or folders of them")
    parser.add_argument("--seeds", type=int, default=20, help="runs of each problem")
    parser.add_argument("--baselines", nargs="*", choices=BASELINES, default=list(BASELINES), help="bare, runs none")
    parser.add_argument("--quantiles", type=float, nargs="+", help="move each limit to these quantiles of TPOT")
    parser.add_argument("--synthetic", action="store_true", help="add the synthetic problems (alone by default)")
    parser.add_argument("--trace", action="store_true", help="print each launch and probe of the guided search")
    parser.add_argument("--timing", action="store_true", help="time the search's choices with 1,000 trials stored")
    parser.add_argument("--roofline", action="store_true", help="hold the roofline alone against the tables")
    parser.add_argument("--referee", action="store_true", help="run one search against stdin and stdout")
    parser.add_argument("--seed", type=int, default=0, help="of the refereed search")
    arguments = parser.parse_args()
    try:
        problems = read(arguments.problems)
    except (OSError, ValueError) as error:
        parser.error(f"cannot read the problems: {error}")
    if arguments.seeds < 1 or (arguments.problems and not problems) or (arguments.referee and len(problems) != 1):
        parser.error("give one seed or more and files that hold problems, exactly one for --referee")

    if arguments.referee:
        pick = guided(Problem.of(problems[0]), Referee(), arguments.seed)
        print(json.dumps({"pick": pick and {"knobs": pick[0], "concurrency": pick[1]}}), flush=True)
    elif arguments.roofline:
        for kind in sorted({each["kind"] for each in problems}):
            errors = np.concatenate([Truth.of(each).roofline_errors() for each in problems if each["kind"] == kind])
            median, tail = np.percentile(errors, [50, 90])
            print(f"{kind}: TPOT is off by {median:.0%} at the median, {tail:.0%} at p90, over {len(errors)} points")
    elif arguments.timing:
        for name, seconds in choosing_seconds().items():
            print(f"{name:40}{seconds:6.2f} s")
    else:
        if arguments.quantiles:
            problems = [with_moved_limit(each, quantile) for each in problems for quantile in arguments.quantiles]
        if arguments.synthetic or not problems:
            problems += synthetic_problems()
        report(problems, arguments.seeds, arguments.baselines, arguments.trace)


if __name__ == "__main__":
    main()
