"""One night of a job: its champion is measured again, and defended against the night's candidates."""

import dataclasses
from time import monotonic

from msgspec.structs import replace

from autotune.errors import AutotuneError, InputError
from autotune.export import FILE_NAMES, export
from autotune.jobs.compare import compare, other_question, score, winning_trial
from autotune.jobs.run import Tonight, run_study
from autotune.records import Config, Trial
from autotune.report.facts import Facts
from autotune.report.measures import measures_of
from autotune.spec.study import StudySpec
from autotune.store.changes import changed, upgrades
from autotune.store.folder import Folder
from autotune.store.history import History, Night
from autotune.store.manifest import CHAMPION, Manifest, Note
from autotune.store.result import Result, load
from autotune.study.prepare.prepared import Prepared
from autotune.study.setup import Prior

_NIGHTS_RECALLED = 5
# How far an earlier probe may be off, as a standard deviation of its logarithm.
_STALE, _STALE_AFTER_AN_UPGRADE = 0.05, 0.3


class Defence:
    """Runs the night's study, and writes what it showed into `night`."""

    def __init__(self, history: History, night: Night) -> None:
        self._history, self._night = history, night
        # The study that set the champion's standard.
        self._crowned = load(history.studies / night.champion) if night.champion else None
        self._is_defended = False
        # The job's baseline, as it reads tonight.
        self._deployed: Config | None = None

    def run(self, spec: StudySpec, accept: bool) -> None:
        tonight = Tonight(f"{self._night.job}-{spec.name}", monotonic(), self._recall, self._earlier())
        result, night = run_study(spec, tonight=tonight), self._night
        night.study, night.gpu_minutes, night.detail = result.study.name, result.gpu_minutes, result.outcome.reason
        night.unit, night.warnings = measures_of(result).rate, result.warnings
        night.output_tok_per_s = result.winner.output_tok_per_s if result.winner else None
        is_crowned = self._judge(result, accept) and result.winner is not None and not result.was_cut_short
        if result.was_cut_short and night.status != "regression":
            night.status = "failed"
        # Exports name versions, so they follow an upgrade that did no harm.
        if is_crowned or (night.status == "no_change" and night.what_changed):
            self._publish(result)
        if is_crowned:
            night.champion = result.study.name
            lossy = "It lowers precision, so its answers can differ." if result.winner and result.winner.lossy else None
            night.detail = " ".join(filter(None, [self._gain(result), lossy, Facts(result).promise, night.detail]))
        champion = winning_trial(result) if is_crowned else result.baseline_trial if self._is_defended else None
        if champion and self._deployed:
            night.not_deployed = _differences(self._deployed, champion)

    def _gain(self, result: Result) -> str | None:
        beaten = "the last champion" if self._is_defended else "the baseline"
        return f"It scores {result.gain.ratio:.2f}x {beaten}." if result.gain and result.verdict == "better" else None

    def _earlier(self) -> Manifest | None:
        """The manifest of the champion's study, or else that of the job's latest study."""
        if self._crowned:
            return self._crowned.manifest
        nights = reversed(self._history.nights())
        folders = (Folder(self._history.studies / night.study) for night in nights if night.study)
        return next((each.read().manifest for each in folders if each.exists), None)

    def _recall(self, prepared: Prepared) -> Prepared:
        """Adds the champion, with its limits and quality reference, so that every night is held to one standard."""
        manifest, domain, crowned = prepared.manifest, prepared.setup.domain, self._crowned
        if deployed := manifest.spec.deployed:
            self._deployed = next(domain.spaces[deployed.engine].first_configs())
        if not crowned or not (champion := winning_trial(crowned)) or _is_another_job(crowned.manifest, manifest):
            return prepared
        if not manifest.can_launch(champion.config):
            if reason := manifest.dropped_engines.get(champion.config.engine):
                raise AutotuneError(f"The champion cannot be measured. {reason}")
            return prepared
        self._is_defended, then = True, crowned.manifest
        prior = Prior(
            domain.changed(champion.config, {}), score(crowned, champion), self._comparable(crowned, manifest)
        )
        reference = then.reference if manifest.model_revision == then.model_revision else None
        note = Note(f"The baseline is the job's champion, from the night {crowned.study.name}.", False, CHAMPION)
        manifest = replace(manifest, limits=then.limits, reference=reference, notes=[*manifest.notes, note])
        return dataclasses.replace(prepared, manifest=manifest, setup=dataclasses.replace(prepared.setup, prior=prior))

    def _comparable(self, crowned: Result, tonight: Manifest) -> list[tuple[Result, float]]:
        """The recent studies that the search can learn from, each with how far things may have moved since."""
        names = [night.study for night in self._history.nights()[-_NIGHTS_RECALLED:] if night.study]
        folders = dict.fromkeys([crowned.study, *(self._history.studies / name for name in names)])
        return [
            (result, _STALE_AFTER_AN_UPGRADE if upgrades(then, tonight) else _STALE)
            for result in (load(folder) for folder in folders if Folder(folder).exists)
            if not (then := result.manifest).sealed and not other_question(then, tonight)
            if then.device == tonight.device
        ]

    def _judge(self, result: Result, accept: bool) -> bool:
        """Sets the night's status. True if tonight's winner and its speed are the standard from now on."""
        night, crowned, is_beaten = self._night, self._crowned, result.verdict == "better"
        if not (crowned and self._is_defended):
            night.status = "first_champion" if result.winner else "none_feasible"
            return True
        night.what_changed = upgrades(crowned.manifest, result.manifest)
        night.status = "new_champion" if is_beaten else "no_change"
        if crowned.manifest.sealed:
            night.status = night.status if result.winner else "none_feasible"
            night.detail = (
                "The champion was crowned under another measure, so it was measured anew, "
                f"and its speed is not compared with the earlier nights'. {night.detail}"
            )
            return True
        held = compare(crowned, result, result.trial(result.manifest.baseline or 0))
        if held.verdict == "regression" and not accept:
            unexplained = "" if night.what_changed else " No engine, driver, model revision or GPU changed."
            night.status = "regression"
            night.detail = f"The champion got slower. {held.reason}{unexplained} {night.detail}"
        return is_beaten or accept

    def _publish(self, result: Result) -> None:
        if not (winner := result.winner):
            return
        files = {file: export(result, winner, kind) for kind, file in FILE_NAMES.items()}
        if (deployed := result.manifest.spec.deployed) and deployed.file:
            try:
                files["baseline.patch"] = export(result, winner, "patch")
            except InputError as error:
                self._night.detail += f" There is no patch. {error}"
        self._history.publish(result.study.name, files)


def _is_another_job(then: Manifest, tonight: Manifest) -> bool:
    """A sealed study was measured by other rules, under which the same settings gave other arrivals or prompts."""
    if then.sealed:
        spec = then.spec.model_copy(update={"arrivals": tonight.spec.pattern})
        then = replace(then, spec=spec, workload_digest=tonight.workload_digest)
    return bool(other_question(then, tonight))


def _differences(deployed: Config, champion: Trial) -> list[str]:
    """Where the deployed configuration differs from the champion, each as `knob: deployed -> champion's`."""
    best = champion.config
    if deployed.engine != best.engine:
        return changed({"engine": (deployed.engine, best.engine)})
    return changed({name: (deployed.knobs.get(name), best.knobs.get(name)) for name in deployed.knobs | best.knobs})
