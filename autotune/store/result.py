"""A stored study, read back: its verdict, and what to deploy."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from autotune.errors import InputError, suggest
from autotune.estimates import Promise
from autotune.records import Blame, Gain, Knobs, Outcome, Probe, Trial, Verdict
from autotune.sizing.cards import price_of
from autotune.spec.limits import Statistic
from autotune.store.fleet import Fleet
from autotune.store.folder import Folder
from autotune.store.manifest import Manifest


@dataclass(frozen=True)
class Deployment:
    """One configuration on all the study's GPUs. Its figures come from its relaunches, if it had any."""

    trial: int
    engine: str
    # Starts one replica.
    command: list[str]
    environment: dict[str, str]
    knobs: Knobs
    flags: Knobs
    replicas: int
    gpus_per_replica: int
    lossy: bool
    startup_s: float | None
    # Launches behind the figures below; 0 if they are the search's own, which are biased upward.
    confirmations: int
    # None if it met the limits at no load. Throughput is that of all replicas together.
    output_tok_per_s: float | None
    # Users in flight, on average; or requests per second if a rate, a demand or open arrivals were named.
    load_per_replica: float | None
    tokens_per_joule: float | None
    cost_per_million_tokens: float | None
    probe: Probe | None
    # What its command loads: the model, or another checkpoint of it.
    checkpoint: str
    # The image in which it was measured, with its digest.
    image: str | None = None
    requests_per_s: float | None = None
    # What those figures are and what they rest on. None for one of a trial's probes.
    promise: Promise | None = None
    # What the study's demand takes of it.
    fleet: Fleet | None = None

    def for_the_demand(self) -> "Deployment":
        """This deployment, scaled to the replicas that the study's demand takes."""
        if not (self.fleet and self.output_tok_per_s and self.requests_per_s):
            return self
        scale = self.fleet.replicas / self.replicas
        tokens, requests = scale * self.output_tok_per_s, scale * self.requests_per_s
        return replace(self, replicas=self.fleet.replicas, output_tok_per_s=tokens, requests_per_s=requests)


@dataclass(frozen=True)
class Result:
    study: Path
    manifest: Manifest
    trials: list[Trial]
    confirmations: list[Trial]

    @property
    def outcome(self) -> Outcome:
        sealed = self.manifest.sealed
        stopped = f"{sealed}, so it cannot go on. Run its command again to be shown how to start from its best trial."
        running = "It is still running, or was interrupted. The same command resumes it."
        return self.manifest.outcome or Outcome("unfinished", stopped if sealed else running)

    @property
    def verdict(self) -> Verdict:
        return self.outcome.verdict

    @property
    def gain(self) -> Gain | None:
        return self.outcome.gain

    @property
    def notes(self) -> list[str]:
        return [note.text for note in self.manifest.notes]

    @property
    def warnings(self) -> list[str]:
        """The notes that anyone who relies on the figures should know of."""
        return [note.text for note in self.manifest.notes if note.is_warning]

    @property
    def model(self) -> str:
        return self.manifest.spec.model

    @property
    def objective(self) -> str:
        return self.manifest.spec.objective

    @property
    def latency(self) -> Statistic | None:
        """The one to be lowered, if that is the objective."""
        return Statistic.parse(self.manifest.spec.latency) if self.objective == "latency" else None

    @property
    def load_unit(self) -> str:
        return "users" if self.manifest.spec.pattern == "closed" else "requests/s"

    @property
    def demand(self) -> float | None:
        return self.manifest.spec.demand

    @property
    def gpu_price(self) -> float | None:
        return price_of(self.manifest.device, self.manifest.spec.gpu_price)

    @property
    def gpu_minutes(self) -> float:
        return sum(launch.gpu_minutes for launch in self.trials + self.confirmations)

    @property
    def candidates(self) -> int:
        """How many rivals of the baseline were measured, or failed by a fault of their own."""
        baseline = self.baseline_trial and self.baseline_trial.config.engine
        rivals = [trial for trial in self.trials if trial.role == "candidate" or trial.config.engine != baseline]
        return sum(bool(trial.probes) or trial.blame is Blame.CONFIGURATION for trial in rivals)

    @property
    def was_cut_short(self) -> bool:
        """Unfinished, and not merely because `trials` left no place for a candidate."""
        return self.verdict == "unfinished" and (self.outcome.stopped != "trials" or self.candidates > 0)

    @property
    def time_spent_s(self) -> dict[str, float]:
        """Where the study's time went, averaged over its GPUs, so that the parts add up to the whole."""
        slots, parts = sum(max(gpus, 1) for gpus in self.manifest.nodes), Counter[str]()
        for trial in self.trials:
            gpus = len(trial.devices)
            parts.update(starts=round(trial.starting_s * gpus), probes=round(trial.probing_s * gpus))
        parts["confirmation"] = round(60 * sum(launch.gpu_minutes for launch in self.confirmations))
        seconds = {name: parts[name] / slots for name in ("starts", "probes", "confirmation")}
        return seconds | {"idle": max(self.manifest.spent_s - sum(seconds.values()), 0)}

    @cached_property
    def ranked(self) -> list[Trial]:
        """The trials that met the limits, by their score in the search."""
        return sorted((trial for trial in self.trials if trial.score), key=lambda trial: -(trial.score or 0))

    @property
    def winner(self) -> Deployment | None:
        """The deployment to run. In an unfinished study it is the leader, which is not confirmed."""
        if self.manifest.outcome is None:
            return self.deployment(self.ranked[0]) if self.ranked else None
        return None if self.outcome.winner is None else self.deployment(self.trial(self.outcome.winner))

    @property
    def baseline_trial(self) -> Trial | None:
        return next((trial for trial in self.trials if trial.number == self.manifest.baseline), None)

    @property
    def baseline(self) -> Deployment | None:
        return self.deployment(trial) if (trial := self.baseline_trial) else None

    @property
    def best_lossless(self) -> Deployment | None:
        """Beside a lossy winner, the best that leaves the arithmetic alone."""
        lossless = [trial for trial in self.ranked if not trial.lossy]
        return self.deployment(lossless[0]) if lossless and self.winner and self.winner.lossy else None

    @property
    def best_by_engine(self) -> dict[str, Deployment]:
        best = {trial.config.engine: trial for trial in reversed(self.ranked)}
        found = {name: self.deployment(best[name]) for name in self.manifest.engines if name in best}
        return found | ({self.winner.engine: self.winner} if self.winner else {})

    @property
    def changes(self) -> dict[str, tuple[Any, Any]]:
        """What the winner does differently: each knob's value in the baseline, and in the winner."""
        old, new = self.baseline, self.winner
        if old is None or new is None:
            return {}
        if old.engine != new.engine:
            return {"engine": (old.engine, new.engine)} | {name: (None, value) for name, value in new.flags.items()}
        return {name: (old.knobs.get(name), value) for name, value in new.knobs.items() if old.knobs.get(name) != value}

    def with_settings(self, **settings: Any) -> "Result":
        """The same measurements, read under other settings such as a demand or a price."""
        spec = self.manifest.spec.model_copy(update=settings)
        return replace(self, manifest=msgspec.structs.replace(self.manifest, spec=spec))

    def trial(self, number: int) -> Trial:
        if found := next((trial for trial in self.trials if trial.number == number), None):
            return found
        raise InputError(f"{self.study} has no trial {number}. `autotune show` lists its trials.")

    def relaunches(self, trial: Trial) -> list[Trial]:
        """The trial's completed relaunches since the search last ended."""
        searched = max(self.trials[-1].number + 1, *(each.after_trials or 0 for each in self.confirmations), 0)
        mine = (each for each in self.confirmations if (each.config, each.after_trials) == (trial.config, searched))
        return [launch for launch in mine if launch.state == "complete" and launch.probes]

    def replicas_by_node(self, deployment: Deployment) -> list[int]:
        """The replicas on each machine that has any, most first. A fleet fills machines like the study's largest."""
        if not deployment.fleet:
            return self._measured_by_node(deployment)
        most = self._measured_by_node(replace(deployment, replicas=self.trial(deployment.trial).replicas))[0]
        return [min(most, deployment.replicas - placed) for placed in range(0, deployment.replicas, most)]

    def _measured_by_node(self, deployment: Deployment) -> list[int]:
        size = deployment.gpus_per_replica
        counts = (gpus // size if size else 1 for gpus in self.manifest.nodes)
        return sorted(filter(None, counts), reverse=True) or [1]

    def log(self, trial: Trial) -> Path:
        return Folder(self.study).log_path(trial)

    def promise(self, trial: Trial) -> Promise | None:
        """The trial's promise: from its relaunches if it had any, else from the search."""
        return self.outcome.promises.get(trial.number, trial.promise)

    def deployment(self, trial: Trial, probe: Probe | None = None) -> Deployment:
        """A trial with its promise, or as one of its probes measured it."""
        manifest, engine, price = self.manifest, trial.config.engine, self.gpu_price
        installed, launch = manifest.installed(trial.config), manifest.launch(trial)
        promise, relaunches = (None, []) if probe else (self.promise(trial), self.relaunches(trial))
        speed = probe.output_tok_per_s * trial.replicas if probe else None
        rate, load = (probe.requests_per_s * trial.replicas, probe.load) if probe else (None, None)
        if promise:
            rate, speed = promise.requests_per_s, promise.requests_per_s * promise.output_tokens
            load = promise.in_flight if manifest.load_as_users and self.load_unit != "users" else promise.load
            served = [each for own in (relaunches if promise.launches else [trial]) for each in own.probes]
            probe = min(served, key=lambda each: (each.overloaded, abs(each.load - promise.load)), default=None)
        size, watts = trial.gpus_per_replica if manifest.gpus else 0, probe and probe.telemetry.power_w
        starts = [each.startup.seconds for each in (trial, *relaunches) if each.startup]
        return Deployment(
            trial=trial.number,
            engine=engine,
            command=launch.argv(engine if installed.on_path else installed.executable),
            environment=launch.environment,
            knobs=trial.config.knobs,
            flags=launch.flags,
            replicas=trial.replicas,
            gpus_per_replica=size,
            lossy=trial.lossy,
            startup_s=max(starts, default=None),
            confirmations=promise.launches if promise else 0,
            output_tok_per_s=speed,
            load_per_replica=load,
            tokens_per_joule=probe.output_tok_per_s / watts if probe and watts else None,
            cost_per_million_tokens=price * trial.gpus_per_replica * trial.replicas / 3600 / speed * 1e6
            if speed and price
            else None,
            probe=probe,
            checkpoint=launch.model,
            image=installed.image.pinned if installed.image else None,
            requests_per_s=rate or None,
            promise=promise,
            fleet=Fleet.of(self.demand, promise, trial.replicas, size, price) if self.demand and promise else None,
        )

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        manifest = self.manifest
        summary = {
            "study": str(self.study),
            "verdict": self.verdict,
            "reason": self.outcome.reason,
            "stopped": self.outcome.stopped,
            "candidates": self.candidates,
            "needed_budget_s": self.outcome.needed_s,
            "gain": self.gain,
            "winner": self.winner,
            "baseline": self.baseline,
            "best_lossless": self.best_lossless,
            "best_by_engine": self.best_by_engine,
            "dropped_engines": manifest.dropped_engines,
            "model": self.model,
            "model_revision": manifest.model_revision,
            "checkpoints": manifest.checkpoints,
            "device": manifest.device,
            "gpus": manifest.gpus,
            "nodes": manifest.nodes,
            "driver": manifest.driver,
            "engine_versions": {name: installed.version for name, installed in manifest.engines.items()},
            "images": {name: image.pinned for name, image in manifest.pins.items()},
            "objective": self.objective,
            "limits": manifest.limits,
            "arrivals": manifest.spec.pattern,
            "demand": self.demand,
            "gpu_minutes": self.gpu_minutes,
            "seconds": manifest.spent_s,
            "time_spent_s": self.time_spent_s,
            "notes": self.notes,
            "warnings": self.warnings,
            "trials": [_flat(trial) for trial in self.trials],
            "confirmations": [_flat(launch) for launch in self.confirmations],
        }
        return dict(msgspec.to_builtins(summary))


def _flat(trial: Trial) -> dict[str, Any]:
    fields = msgspec.structs.asdict(trial)
    del fields["config"], fields["capacity"]
    return fields | {"engine": trial.config.engine, "knobs": trial.config.knobs}


def studies(directory: Path) -> list[str]:
    """The names by which `load` finds the studies in this folder, and the nights of its nightly jobs."""
    root = directory.expanduser()
    files = (file for pattern in ("*", "nights/*", "*/nights/*") for file in root.glob(f"{pattern}/study.json"))
    return sorted(str(file.parent.relative_to(root)) for file in files)


def load(study: str | Path, dir: str | Path = "runs") -> Result:
    """Open a study by its folder, or by its name under `dir`."""
    places = (Folder(path.expanduser().absolute()) for path in (Path(study), Path(dir, study)))
    folder = next((place for place in places if place.exists), None)
    if folder is None:
        remedy = suggest(str(study), studies(Path(dir)), "`autotune list` shows the studies.")
        raise InputError(f"There is no study {study}, as a folder or under {dir}. {remedy}")
    records = folder.read()
    return Result(folder.path, records.manifest, records.trials, records.confirmations)
