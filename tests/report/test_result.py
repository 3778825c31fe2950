"""The result as a reviewer reads it, from whole studies on the simulated bench."""

import dataclasses
import io
import json
import re
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace
from rich.console import Console

from autotune import load
from autotune.records import Config, Installed
from autotune.report import render
from autotune.report.charts import charts
from autotune.report.commands import command_diff
from autotune.report.facts import Facts
from autotune.report.summary import summarise
from autotune.report.words import figure, load_words
from tests import samples
from tests.standin.world import Scripted, by_flavour, study

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("result")]
FAST = {"flavour": ["fast"]}


def printed(result):
    screen = Console(file=io.StringIO(), width=200)
    screen.print(*summarise(result), sep="\n")
    return screen.file.getvalue()


@pytest.fixture(scope="module")
def unlucky():
    """The baseline's launch in the search is far slower than its relaunches."""
    return study(FAST, Scripted(lambda launch: 1 if "flavour" in launch.flags or launch.nth else 0.4))


@pytest.fixture(scope="module")
def won():
    return study(FAST, Scripted(by_flavour(fast=1.3), noise=0.01), nodes=[4])


@pytest.mark.parametrize("name", ["unlucky", "won"])
def test_every_chart_shows_the_figures_of_the_table(request, name):
    facts = Facts(result := request.getfixturevalue(name))
    table, figures = facts.side_by_side(facts.contenders), charts(facts)
    front, curve = ({trace["name"]: trace for trace in figures[each][0]["data"]} for each in ("front", "curves"))
    rules = {shape["name"]: shape["y0"] for shape in figures["progress"][0]["layout"]["shapes"]}
    assert len(facts.contenders) == 2
    for place, (side, deployment) in enumerate(facts.contenders.items()):
        assert figure(*front[side]["y"]) == figure(rules[side]) == table["Output tokens/s"][place]
        assert figure(*front[side]["x"]) == figure(*curve[side]["y"]) == table["p95 TPOT, ms (limit 20)"][place]
        assert figure(*curve[side]["x"]) == table["Requests/s"][place]
        relaunches = result.relaunches(result.trial(deployment.trial))
        assert (
            len(front[f"{side}, relaunched"]["y"])
            == sum(not p.overloaded for each in relaunches for p in each.probes)
            > 0
        )
        if deployment.confirmations > 1:
            assert len(table["Each relaunch, tokens/s"][place].split(" / ")) == deployment.confirmations
    ends = [each * result.gain.ratio / facts.compared[1].output_tok_per_s for each in front["95% interval"]["y"]]
    assert ends == pytest.approx([result.gain.low, result.gain.high])


def test_the_timeline_paints_each_start_over_its_launch(won):
    *_, on_top = charts(Facts(won))["timeline"][0]["data"]
    lanes = sum(len(each.devices) for each in won.trials + won.confirmations if each.startup)
    assert on_top["name"] == "Starting" and on_top["x"] == pytest.approx([Scripted.start_s / 60] * lanes, abs=0.001)


def test_small_figures_keep_their_digits_and_their_grammar():
    assert [figure(each) for each in (1.7, 0.0421, 12345.6)] == ["1.70", "0.0421", "12,346"]
    assert [load_words(each, "users") for each in (1, 2)] == ["1 user", "2 users"]


def test_a_figure_of_the_search_that_is_far_from_the_tables_is_explained(unlucky, won):
    assert unlucky.trials[0].score < 0.6 * unlucky.baseline.output_tok_per_s
    said = f"In the search, trial 0 gave {figure(unlucky.trials[0].score)} tokens/s"
    assert all(said in text for text in (printed(unlucky), render(unlucky), render(unlucky, "md")))
    assert f"In the search, trial {won.winner.trial}" not in printed(won)


def test_a_baseline_that_drifted_is_a_warning_beside_the_verdict():
    world = Scripted(lambda launch: 1 if "flavour" in launch.flags or launch.nth else 0.4)
    result = study(FAST, world, objective="latency", concurrency=8)
    (warning,) = result.to_dict()["warnings"]
    assert "speed changed" in warning and f"Warning: {warning}" in printed(result)
    assert "> **Warning:** The baseline" in render(result, "md").partition("## ")[0]


def test_the_diff_is_in_every_format(won):
    assert "\n+   --flavour fast\n" in printed(won)
    assert "<ins>+   --flavour fast\n</ins>" in render(won)
    assert "\n+   --flavour fast\n" in render(won, "md").partition("```diff\n")[2].partition("```")[0]


def diff(result, old, new, engine="vllm"):
    baseline, winner = result.trials[0], result.trial(result.outcome.winner)
    baseline.config, baseline.flags = Config("vllm", samples.DEFAULTS | old), old
    winner.config, winner.flags = Config(engine, samples.DEFAULTS | new), new
    return [str(line) for line in command_diff(result)]


def test_a_diff_pairs_each_flag_whatever_the_order_and_gives_the_defaults(tmp_path):
    result = samples.study(tmp_path, model="/model")
    old = {"seed": 1, "max-num-batched-tokens": 512, "dtype": "half", "env:A": "1"}
    new = {"dtype": "half", "kv-cache-dtype": "fp8", "seed": 2, "env:A": "a b"}
    assert diff(result, old, new) == [
        "- # 8 replicas on 1 GPU each",
        "+ # 2 replicas on 4 GPUs each",
        "- A=1",
        "+ A='a b'",
        "  vllm serve /model",
        "    --dtype half",
        "+   --kv-cache-dtype fp8  # was the default, auto",
        "-   --seed 1",
        "+   --seed 2",
        "-   --max-num-batched-tokens 512  # now the default, 8192",
    ]


def test_a_diff_between_engines_replaces_the_command_and_a_value_stays_on_its_line(tmp_path):
    result = samples.study(tmp_path, model="/model")
    samples.amend(result, engines=result.manifest.engines | {"sglang": Installed("sglang", "1.0.1")})
    lines = diff(result, {}, {"chat-template": "a\n- b"}, "sglang")
    assert lines.index("- vllm serve /model") + 1 == lines.index("+ sglang serve")
    assert "+   --chat-template 'a\\n- b'" in lines


def test_with_a_demand_the_diff_has_the_replicas_that_it_takes(tmp_path):
    result = samples.study(tmp_path)
    samples.amend(result, spec={"demand": 500})
    old, new = (each.fleet.replicas for each in (result.baseline, result.winner))
    assert [str(line).partition(" on ")[0] for line in command_diff(result)[:2]] == [
        f"- # {old} replicas",
        f"+ # {new} replicas",
    ]
    assert old > 8 and f"for one of {new} replicas" in printed(result)
    assert [text.count("Serving 500") for text in (printed(result), render(result), render(result, "md"))] == [1, 1, 1]


def test_a_baseline_that_stays_has_no_diff(unlucky):
    assert (unlucky.verdict, command_diff(unlucky)) == ("no_clear_gain", [])
    assert "The baseline's command" in printed(unlucky)


def test_at_a_limit_the_load_is_never_called_too_little(tmp_path):
    result = study(FAST, Scripted(), objective="latency", concurrency=4, slo="tpot_p95=9.2ms")
    assert result.trials[0].bottleneck not in (None, "too little load")
    assert study(FAST, Scripted(), objective="latency", concurrency=4).trials[0].bottleneck == "too little load"

    stored = samples.study(tmp_path)
    stored.trials[0].bottleneck = stored.trials[1].bottleneck = "too little load"
    stored.trials[1].best = stored.trials[1].probes[0]
    assert "the limit on p95 TPOT" in printed(stored) and "none at this load" in printed(stored)


def test_if_nothing_meets_the_limits_the_nearest_miss_is_named():
    result = study(FAST, Scripted(by_flavour(fast=2)), slo="tpot_p95=5ms,ttft_p95=1s")
    said = r"Trial 1 came closest: at [\d.]+ requests/s, p95 TPOT is 6\.\d+ ms, over its limit of 5 ms"
    assert result.verdict == "none_feasible"
    assert all(re.search(said, text) for text in (printed(result), render(result), render(result, "md")))


def test_a_gain_that_is_not_the_ratio_of_the_table_says_why(won):
    def with_gain(ratio):
        moved = replace(won.outcome, gain=replace(won.gain, ratio=ratio))
        return printed(dataclasses.replace(won, manifest=replace(won.manifest, outcome=moved)))

    shown = won.winner.output_tok_per_s / won.baseline.output_tok_per_s
    assert "cautious figures" not in with_gain(shown) and "cautious figures" in with_gain(0.9 * shown)


def test_a_study_of_the_first_release_reads_like_any_other(tmp_path):
    file = shutil.copytree(Path(__file__).parents[1] / "store/format-1", tmp_path / "study") / "study.json"
    stored = json.loads(file.read_text())
    stored["outcome"]["reason"] = "Its 2 fresh launches beat the baseline's 2."
    file.write_text(json.dumps(stored))
    result = load(file.parent)
    text = printed(result)
    assert "Trial 1 stayed clearly ahead" in text and "2 relaunches" in text and "+   --kv-cache-dtype fp8" in text
    assert "Best lossless" not in text and "keep the precision, the baseline is the best" in text
