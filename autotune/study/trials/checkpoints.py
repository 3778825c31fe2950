"""Each checkpoint that the user named gets a launch, or the study says why not."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from autotune.records import Blame, Cause, Config, Finding, Trial
from autotune.search.domain import Candidate, Domain
from autotune.search.optimizer import Allowed, Optimizer
from autotune.study.prepare.checkpoints import left_out

if TYPE_CHECKING:  # `plan` uses this module, and should not wait for a database library to load.
    from autotune.store.journal import Journal


def owed_layouts(domain: Domain, trials: Sequence[Trial], allowed: Allowed) -> list[Candidate]:
    """Of the checkpoints that have had no launch. All else is at its default, so that a failure is the checkpoint's."""
    launched = {None, *(trial.config.checkpoint for trial in trials)}
    layouts = [domain.candidate(config) for config in domain.layouts() if config.checkpoint not in launched]
    possible = [each for each in layouts if not each.ruled_out and allowed(each)]
    roomy = {each.config.checkpoint for each in possible if each.fit.is_roomy}
    return [each for each in possible if each.fit.is_roomy or each.config.checkpoint not in roomy]


def first_launches(optimizer: Optimizer, layouts: Sequence[Candidate]) -> list[Candidate]:
    """Each checkpoint in the most promising of these layouts, best first."""
    scores, best = dict(zip(layouts, optimizer.predict(layouts), strict=True)), dict[str | None, Candidate]()
    for layout in sorted(layouts, key=lambda each: -scores[each]):
        best.setdefault(layout.config.checkpoint, layout)
    return list(best.values())


def is_rejected(config: Config, trials: Sequence[Trial]) -> bool:
    """Whether its checkpoint has failed on this engine in a way that no knob can mend, and has never worked."""
    key = config.engine, config.checkpoint
    same = [trial for trial in trials if config.checkpoint and (trial.config.engine, trial.config.checkpoint) == key]
    causes = {trial.failure.cause for trial in same if trial.failure}
    return bool(causes & {Cause.QUALITY, Cause.BAD_CHECKPOINT}) and not any(trial.probes for trial in same)


def may_calibrate(domain: Domain, config: Config) -> bool:
    """Nothing can check the launch that sets the standard, so another checkpoint may only if the model cannot run."""
    own = (domain.candidate(layout) for layout in domain.layouts() if not layout.checkpoint)
    return not config.checkpoint or all(each.ruled_out for each in own)


def own_fault(config: Config, failure: Finding) -> Finding:
    """That an engine cannot load one checkpoint says nothing of the model's others, nor one image of the next."""
    if failure.blame is not Blame.MODEL or not (config.checkpoint or config.image):
        return failure
    return replace(failure, cause=Cause.BAD_CHECKPOINT if config.checkpoint else Cause.BAD_IMAGE)


def flag_checkpoints(domain: Domain, journal: "Journal") -> None:
    """Names each that was not measured. What an earlier run of the study said of them is out of date."""
    manifest = journal.manifest
    for name in manifest.checkpoints:
        journal.retract(key := f"checkpoint {name}")
        trials = [trial for trial in journal.trials if trial.config.checkpoint == name]
        if not any(trial.probes for trial in trials):
            journal.remark(_why_unmeasured(name, trials, domain, has_reference=manifest.reference is not None), key)
        elif any(trial.number == manifest.standard for trial in trials) and journal.baseline not in trials:
            journal.note(
                f"--checkpoint {name} gave the answers that others are compared with: the model does not fit.", key
            )


def _why_unmeasured(name: str, trials: list[Trial], domain: Domain, has_reference: bool) -> str:
    for trial in trials:
        if failure := trial.failure:
            fate = (
                "was rejected for the quality of its answers" if failure.cause == Cause.QUALITY else "was not measured"
            )
            return f"--checkpoint {name} {fate} (trial {trial.number}). {failure.evidence}"
    layouts = [domain.candidate(config) for config in domain.layouts() if config.checkpoint == name]
    if layouts and all(each.ruled_out for each in layouts):
        return left_out(name, str(min(layouts, key=lambda each: each.gpus).ruled_out))
    if not has_reference:
        return left_out(name, "the baseline gave no answers to check its quality against")
    return left_out(name, "the search ended before its turn")
