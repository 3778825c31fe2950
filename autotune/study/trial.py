"""One trial: launch, check that the engine does what its label says, check quality, search the load."""

from dataclasses import dataclass

import structlog

from autotune.bench.placement import Place
from autotune.doctor.diagnosis import speed_findings
from autotune.engines import ENGINES
from autotune.measure import quality
from autotune.measure.prober import LaunchError, request_failure
from autotune.records import Config, Finding, Probe, Startup, Trial
from autotune.search.bench import search_load
from autotune.search.domain import arithmetic
from autotune.sizing.memory import cache_tokens
from autotune.spec.limits import format_limits, format_seconds
from autotune.study.bottleneck import bottleneck
from autotune.study.prepare import nearby
from autotune.study.replica import Replica, replica_on
from autotune.study.state import Study
from autotune.study.verdict import MIN_ROUNDS

_LEAST_CANDIDATES = 2
_LEAST_PROBES, _PROBES_PER_TRIAL = 2, 3
log = structlog.get_logger()


@dataclass
class _Recorded:
    """Stores each probe as it arrives. The optimizer is used under the study's lock, which is let go for the probe."""

    study: Study
    trial: Trial
    replica: Replica

    def measure(self, load: float, arrivals: str | None = None) -> Probe:
        self.study.lock.release()
        try:
            return self.replica.probe(load, arrivals)
        finally:
            self.study.lock.acquire()

    def probe(self, load: float) -> Probe:
        probe = self.measure(load)
        self.trial.probes = [*self.trial.probes, probe]
        self.study.save(self.trial, send=False)
        log.info(
            "probed",
            trial=self.trial.number,
            load=f"{load:g}",
            output_tok_per_s=round(probe.output_tok_per_s, 1),
            meets_limits=self.study.optimizer.goal.meets(probe),
        )
        return probe


def run_trial(study: Study, trial: Trial, place: Place) -> None:
    """Fills in the trial. A failure is raised as a `LaunchError`."""
    with replica_on(study, trial, place) as replica:
        trial.startup = replica.start()
        calibrating = not any(each.probes for each in study.journal.trials)
        with study.lock:
            check_label(study, trial, trial.startup)
        if calibrating:
            _warn_of_budget(study)
            _make_reference(study, trial, replica)
        else:
            _check_quality(study, trial, replica)
        recorded = _Recorded(study, trial, replica)
        with study.lock:
            if study.optimizer.goal.limits is None:
                _derive_limits(study, recorded)
            thorough = trial.number == study.manifest.baseline
            search_load(study.optimizer, trial.config, recorded, thorough, lambda: _has_time(study, trial))
    broken = [probe for probe in trial.probes if probe.requests_failed and "timed out" not in probe.errors]
    if broken and len(broken) == len(trial.probes) and not study.optimizer.goal.best(broken, trial.replicas):
        raise LaunchError(request_failure(next(iter(broken[-1].errors))))


def _has_time(study: Study, trial: Trial) -> bool:
    """Whether another probe fits. A trial that has found a good load leaves time for those still asked for."""
    after_s = study.now + study.probe_s
    if len(trial.probes) < _LEAST_PROBES or not study.optimizer.goal.best(trial.probes, trial.replicas):
        return not trial.probes or after_s < study.end_s
    to_come = max((study.spec.trials or 0) - len(study.journal.trials), 0)
    owed_s = to_come * (study.start_s + _PROBES_PER_TRIAL * study.probe_s) / study.domain.gpus
    can_all_run = trial.started_s + study.start_s + owed_s < study.search_end_s
    return after_s + owed_s * can_all_run < study.search_end_s


def score(study: Study, trial: Trial) -> None:
    """Conclude a trial from its probes."""
    goal, candidate = study.optimizer.goal, study.domain.candidate(trial.config)
    trial.best = goal.best(trial.probes, trial.replicas)
    trial.score = goal.score(trial.best, trial.replicas) if trial.best else None
    leading = max((each.score or 0 for each in study.journal.trials), default=0)
    beaten = (trial.score or 0) < 0.95 * leading and trial.number != study.manifest.baseline
    trial.state = "dropped" if beaten else "complete"
    if shown := trial.best or min(trial.probes, key=lambda probe: probe.load, default=None):
        trial.bottleneck = bottleneck(
            shown,
            candidate,
            study.domain,
            held_by_limits=any(p.load > shown.load or not goal.meets(p) for p in trial.probes),
        )


def check_label(study: Study, trial: Trial, startup: Startup) -> None:
    """An engine that quietly does something else must not win as what it was asked to be."""
    changed = {
        name: value for name, value in startup.actual.items() if trial.config.knobs.get(name) not in (None, value)
    }
    said = ", ".join(f"{name}={value}" for name, value in changed.items())
    if changed and trial.role == "candidate":
        cause = "backend_fallback" if "backend" in changed else "setting_changed"
        raise LaunchError(Finding(cause, f"The engine ran with {said} instead.", "Ask for what it can do."))
    if changed and trial.role == "default":
        study.note(
            f"With its defaults, {trial.config.engine} chose {said} by itself. Trial {trial.number} is labelled so."
        )

    shape, model = (
        study.domain.candidate(trial.config).fit.shape,
        study.domain.spaces[trial.config.engine].setting.model,
    )
    logged_gib = study.domain.logged_kv_cache_gib(trial.config, startup)
    held = startup.kv_cache_tokens or (cache_tokens(model, shape, logged_gib) if logged_gib and model.known else None)
    # A cache for sliding windows holds a full context in fewer tokens than it has.
    plain = all(group.window is None for group in model.attention) and not model.state
    served = min(filter(None, (startup.context, plain and held)), default=None)
    if served and study.manifest.context and served < study.manifest.context:
        evidence = f"It serves {served:,} tokens of context, and {study.manifest.context:,} are required."
        raise LaunchError(Finding("context_truncated", evidence, "Give it more KV cache, or lower --context."))
    study.domain.correct(trial.config, startup)


def true_config(trial: Trial) -> Config:
    """A default launch is stored under the values that the engine really used."""
    actual = trial.startup.actual if trial.startup and trial.role == "default" else {}
    return Config(trial.config.engine, trial.config.knobs | actual)


def _warn_of_budget(study: Study) -> None:
    launches = 1 + _LEAST_CANDIDATES + 2 * MIN_ROUNDS
    needed_s = launches * study.start_s + _PROBES_PER_TRIAL * launches * study.window_s / 2
    if study.spec.budget_s < needed_s:
        study.note(
            f"The budget is too small: a start takes {format_seconds(study.start_s)}, so a baseline, "
            f"{_LEAST_CANDIDATES} candidates and their confirmation need about {format_seconds(needed_s)}. "
            "Run again with a larger --budget to go on."
        )


def _derive_limits(study: Study, recorded: _Recorded) -> None:
    optimizer, trial = study.optimizer, recorded.trial
    unloaded = recorded.measure(1, "closed") if optimizer.goal.open_loop else recorded.probe(1)
    if not unloaded.requests_ok:
        raise LaunchError(request_failure(next(iter(unloaded.errors), "timed out")))
    optimizer.goal = optimizer.goal.derived_from(unloaded)
    study.manifest.limits = format_limits(list(optimizer.goal.limits or ()))
    study.save()
    log.info("limits derived from the baseline", slo=study.manifest.limits)
    if not optimizer.goal.open_loop:
        optimizer.observe(trial.config, unloaded)


def warn_if_slow(study: Study, trial: Trial) -> None:
    alone = min(trial.probes, key=lambda probe: probe.load, default=None)
    if alone and alone.load == 1 and alone.tpot_ms.p50 and not study.optimizer.goal.open_loop:
        space = study.domain.spaces[trial.config.engine]
        for finding in speed_findings(space.engine, trial.config.knobs, space.setting, 1000 / alone.tpot_ms.p50):
            if finding.severity != "note":
                study.note(f"The baseline is suspiciously slow. {finding.evidence} {finding.remedy}")


def _make_reference(study: Study, trial: Trial, replica: Replica) -> None:
    tokens, domain = study.setup.tokens, study.domain
    if tokens is None or study.manifest.reference:
        return
    with study.lock:
        kinds = {_arithmetic(study, config) for config in (trial.config, *nearby(domain))}
    if len(kinds) == 1:
        return
    if trial.lossy:
        study.note(f"No lossless launch started, so quality is held against trial {trial.number}, which is lossy.")
    prompts = quality.quality_prompts(study.setup.workload, tokens, study.manifest.context or 2**20)
    calibrate = not all(ENGINES[name].always_scores for name in domain.spaces)
    study.manifest.reference = quality.make_reference(replica, tokens, prompts, calibrate)
    study.save()


def _check_quality(study: Study, trial: Trial, replica: Replica) -> None:
    reference, tokens = study.manifest.reference, study.setup.tokens
    standard = next(each for each in study.journal.trials if each.probes)
    with study.lock:
        kinds = {_arithmetic(study, each.config) for each in (standard, trial)}
    if reference is None or tokens is None or len(kinds) == 1:
        return
    found = trial.quality = quality.check(replica, tokens, reference, study.spec.quality_tolerance)
    if not found.passed:
        evidence = (
            f"Its outputs are {found.distance:.3f} from the baseline's by {found.method.replace('_', ' ')}, "
            f"and {study.spec.quality_tolerance:g} is allowed."
        )
        raise LaunchError(Finding("quality", evidence, "Keep the baseline's precision, or raise --quality-tolerance."))


def _arithmetic(study: Study, config: Config) -> tuple[object, ...]:
    return arithmetic(config, study.domain.candidate(config).fit.shape)
