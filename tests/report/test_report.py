import csv
import io
import random
import re
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt
from msgspec.structs import replace

from autotune.errors import InputError
from autotune.records import Config, Finding, Gain, Installed, Outcome, Percentiles, Quality
from autotune.report import FORMATS, render, trend_page
from autotune.report.effects import effects
from autotune.report.front import Tradeoff
from autotune.report.trials import excerpt
from autotune.store.manifest import Note
from tests import browser, samples

MARKUP = "</script></pre><marquee>*a* _b_ [c](d) | `e` &amp; <a href='f'>g</a>\n```\n# h\n<marquee>"
NIGHTS = [
    ("2026-01-01T02:00:00+00:00", 900.0, "first_champion"),
    ("2026-01-02T02:00:00+00:00", 910.0, "no_change"),
    ("2026-01-03T02:00:00+00:00", None, "failed"),
    ("2026-01-04T02:00:00+00:00", 1200.0, "new_champion"),
    ("2026-01-06T02:00:00+00:00", 700.0, "regression"),
]


def confirmed(result):
    samples.amend(result, spec={"gpu_price": 2.5})
    samples.amend(result, notes=[Note("The baseline's GPU was throttled by its power cap.")])
    for number, source in enumerate([0, result.outcome.winner] * 2):
        start = result.manifest.spent_s + 200 * (number // 2)
        times = {"started_s": start, "ended_s": start + 150, "after_trials": len(result.trials)}
        devices = [f"host:{4 * (number % 2) + gpu}" for gpu in range(result.trial(source).gpus_per_replica)]
        result.confirmations.append(
            replace(result.trial(source), number=number, role="confirmation", devices=devices, **times)
        )
    for trial in result.trial(0), result.trial(result.outcome.winner):
        result.outcome.promises[trial.number] = replace(trial.promise, launches=2)
    return (
        "GPUs per replica",
        "2 relaunches",
        "95% interval",
        "Best lossless",
        "Cost per million",
        "Tokens per joule",
        "throttled",
    )


def unfinished(result):
    samples.amend(result, outcome=None)
    result.trials[-1] = replace(result.trials[-1], state="running", ended_s=0, probes=[], best=None, score=None)
    return "unfinished", "leader so far, unconfirmed"


def no_trials(result):
    result.trials.clear()
    samples.amend(result, outcome=None, baseline=None, limits=None)
    return ("No trial has run yet",)


def only_failures(result):
    result.trials[:] = [trial for trial in result.trials if trial.failure]
    result.log(result.trials[0]).unlink()
    samples.amend(result, outcome=Outcome("none_feasible", "Every launch failed."), baseline=None)
    return "Nothing met the limits", "CUDA out of memory", "INFO loading", "Lower the memory fraction"


def none_feasible(result):
    result.trials[:] = [replace(trial, best=None, score=None) for trial in result.trials]
    samples.amend(result, outcome=Outcome("none_feasible", "Too slow."), limits="user_tok_per_s_p95=900")
    for trial in result.trials:
        trial.probes = [replace(probe, judged_ms={"user_tok_per_s_p95": probe.tpot_ms.p95}) for probe in trial.probes]
    return "Nothing met the limits", "under its limit of 900 tokens/s", "outside"


def no_clear_gain(result):
    samples.amend(result, outcome=Outcome("no_clear_gain", "Within the noise.", 0, Gain(1.01, 0.97, 1.05)))
    return "keep the baseline", "0.97", "Best candidate"


def on_the_cpu(result):
    result.trials[:] = [replace(t, replicas=1, devices=["host:cpu"], memory=None) for t in result.trials[:3]]
    samples.amend(result, gpus=0, device="CPU", limits=None)
    samples.amend(result, outcome=Outcome("better", "It won.", 2), spec={"objective": "throughput"})
    return "CPU-minutes", "Too few trials"


def for_latency(result):
    samples.amend(result, spec={"objective": "latency", "rate": 2, "arrivals": "poisson"})
    result.trials[:] = [replace(trial, score=trial.best and 1000 / trial.best.e2e_ms.p50) for trial in result.trials]
    return "p50 end-to-end latency", "requests/s", "as fast as the baseline", f"{result.trials[1].best.e2e_ms.p50:,.0f}"


def for_energy(result):
    samples.amend(result, spec={"objective": "energy"})
    return ("Energy, tokens/J",)


def for_embeddings(result):
    def pooled(probe):
        return probe and replace(probe, ttft_ms=Percentiles(), tpot_ms=Percentiles(), judged_ms={})

    result.trials[:] = [replace(t, probes=list(map(pooled, t.probes)), best=pooled(t.best)) for t in result.trials]
    samples.amend(result, limits=None, task="embed")
    assert not re.search("TTFT|TPOT|[Tt]okens/s", Page(render(result)).text + render(result, "md"))
    return "Inputs/s", "p95 end-to-end latency", "Inputs per joule"


def several_engines(result):
    samples.amend(
        result,
        engines=result.manifest.engines
        | {"sglang": Installed("/bin/sglang", "1.0.1"), "lmdeploy": Installed("/bin/x", "0.18.0")},
    )
    samples.amend(result, dropped_engines={"lmdeploy": "It does not know this architecture."})
    result.trials[1].config = Config("sglang", {"tp-size": 2})
    return "Best sglang", "lmdeploy: It does not know this architecture."


def with_markup(result):
    samples.amend(result, spec={"model": MARKUP}, workload=MARKUP, device=MARKUP)
    samples.amend(result, notes=[Note(MARKUP)])
    samples.amend(result, outcome=replace(result.outcome, reason=MARKUP))
    for trial in result.trials:
        trial.config.knobs[MARKUP] = trial.flags["chat-template"] = MARKUP + str(trial.number % 2)
        trial.devices, trial.bottleneck = [MARKUP], MARKUP
        trial.failure = trial.failure and Finding(MARKUP, MARKUP, MARKUP)
        result.log(trial).write_text(MARKUP)
    return (" ".join(MARKUP.split()),)


STUDIES = [
    *(confirmed, unfinished, no_trials, only_failures, none_feasible, no_clear_gain),
    *(on_the_cpu, for_latency, for_energy, for_embeddings, several_engines, with_markup),
]


class Page(HTMLParser):
    """The tags of a page, and the text that a reader sees."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.parts = set(), []
        self.feed(html)
        self.text = " ".join("".join(self.parts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.parts += [] if self.cdata_elem in ("script", "style") else [data]


@pytest.fixture
def result(tmp_path):
    return samples.study(tmp_path / "runs" / "mine")


@pytest.mark.parametrize("shape", STUDIES)
def test_every_kind_of_study_has_a_report(result, shape):
    wanted = shape(result)
    markdown = MarkdownIt("commonmark").enable("table").render(render(result, "md"))
    for page in (Page(render(result)), Page(markdown)):
        assert [text for text in wanted if text not in page.text] == []
        assert not page.tags & {"marquee", "a", "em"} and not re.search(r"\b(None|nan)\b", page.text)
    assert len(list(csv.reader(io.StringIO(render(result, "csv"))))) == 1 + len(result.trials + result.confirmations)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [confirmed, unfinished, no_trials, only_failures, for_latency, with_markup])
def test_it_works_in_a_browser(result, shape):
    shape(result)
    (path := result.study / FORMATS["html"]).write_text(render(result))
    browser.check_report(path)


@pytest.mark.slow
def test_markup_stays_text_in_charts_and_a_point_is_copied(result):
    with_markup(result)
    (path := result.study / FORMATS["html"]).write_text(render(result))
    with browser.opened(path) as page:
        assert page.locator(".chart").count() == 5 and page.locator("a, marquee").count() == 0
        assert "<a href='f'>g</a>" in page.locator("#timeline .ytick").text_content()
        page.locator("#front summary").click()
        page.locator("#front .copy").last.click()
        assert page.evaluate("navigator.clipboard.readText()") == "autotune export mine --trial 2 --load 384"


def test_an_unknown_format_is_refused(result):
    with pytest.raises(InputError, match="Did you mean html"):
        render(result, "htm")


def test_a_formula_stays_text_in_the_csv(result):
    formulas = {"a": "=1+1", "b": "+A1", "c": "-2+3", "d": "@SUM(1)", "e": " =1", "f": "\t1", "=g": ["=1", "x"]}
    result.trials[0].config.knobs.update(formulas | {"number": -1, "plain": 'a,"b"\nc'})
    row = next(csv.DictReader(io.StringIO(render(result, "csv"))))
    assert [row[f"knob.{name}"][0] for name in formulas] == ["'"] * len(formulas)
    assert (row["knob.number"], row["knob.plain"], row["number"]) == ("-1", 'a,"b"\nc', "0")
    assert float(row["output_tok_per_s"]) == result.baseline.output_tok_per_s


def test_the_front_is_every_point_that_nothing_beats(result):
    result.trials[2].quality = Quality("log_likelihood", 0.5, passed=False)
    result.trials[1].probes[0] = replace(result.trials[1].probes[0], output_tok_per_s=1e9, overloaded=True)
    tradeoff = Tradeoff(result)
    pairs = {(point.latency_ms, point.output_tok_per_s) for point in tradeoff.points}
    unbeaten = [a for a in pairs if not any(b != a and b[0] <= a[0] and b[1] >= a[1] for b in pairs)]
    assert [(point.latency_ms, point.output_tok_per_s) for point in tradeoff.front] == sorted(unbeaten)
    assert all(point.trial.number != 2 and point.output_tok_per_s < 1e9 for point in tradeoff.points)


def scored(score, count=40):
    rng = random.Random(0)
    knobs = [{"a": rng.choice([1, 2]), "b": rng.choice(["x", "y", None]), "c": rng.random()} for _ in range(count)]
    trial = samples.trial(0, samples.DEFAULTS)
    return [replace(trial, config=Config("vllm", each), score=score(each) * rng.uniform(0.97, 1.03)) for each in knobs]


def test_the_knob_that_mattered_is_found_and_noise_is_not():
    first, *others = effects(scored(lambda knobs: 100 * knobs["a"])).knobs
    assert (first.knob, first.best, first.worst, first.ratio) == ("a", "2", "1", pytest.approx(2, rel=0.05))
    assert max(effect.ratio for effect in others) < 1.05
    assert effects(scored(lambda knobs: 100)).knobs == []
    assert "Too few" in effects(scored(lambda knobs: 100 * knobs["a"], count=7)).remark


def test_an_excerpt_is_the_cause_without_colours_or_secrets(tmp_path):
    log = tmp_path / "engine.log"
    log.write_bytes(b"early\n" * 50 + b"\xff hf_" + b"a" * 30 + b"\n\x1b[31mthe cause\x1b[0m\n" + b"late\n" * 50)
    text = excerpt(log, "the cause")
    assert "***\nthe cause\n" in text and "hf_" not in text and len(text.splitlines()) == 12
    assert set(excerpt(log, "never logged").split()) == {"late"}


def test_the_trend_page_is_small_and_shows_every_night():
    html = trend_page({MARKUP: NIGHTS[::-1], "new": NIGHTS[:1], "broken": NIGHTS[2:3], "empty": []})
    page = Page(html)
    assert len(html) < 20_000 and not page.tags & {"marquee", "script"}
    assert re.findall(r'<circle class="(\w+)"', html)[:5] == [status for _, _, status in NIGHTS]
    assert "1,200 tokens/s" in page.text and "No champion yet" in page.text and "No job" in trend_page({})


@pytest.mark.slow
def test_the_trend_page_fits_a_phone(tmp_path):
    (path := tmp_path / "trend.html").write_text(trend_page({"chat": NIGHTS}))
    browser.check_report(path)
