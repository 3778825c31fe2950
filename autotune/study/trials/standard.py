"""What every launch is held against. It is fixed once, on the first baseline that runs, and never moves."""

from dataclasses import dataclass

from autotune.bench.base import Replica
from autotune.engines import ENGINES
from autotune.measure.client.prober import LaunchError
from autotune.records import Cause, Finding, Quality, Reference, Trial
from autotune.search.domain import Candidate
from autotune.search.goal import Goal
from autotune.store.manifest import Manifest
from autotune.study.setup import Setup


@dataclass(frozen=True)
class Standard:
    goal: Goal
    # The candidate that gave it.
    source: Candidate
    # None if no candidate computes differently, or if quality cannot be checked.
    reference: Reference | None
    tolerance: float

    @classmethod
    def stored(cls, setup: Setup, manifest: Manifest, trials: list[Trial]) -> "Standard | None":
        goal = Goal.of(setup.spec, manifest.limits)
        source = next((trial for trial in trials if trial.number == manifest.standard), None)
        if source is None or goal.limits is None:
            return None
        return cls(goal, setup.domain.candidate(source.config), manifest.reference, setup.spec.quality_tolerance)

    async def check_quality(self, candidate: Candidate, replica: Replica) -> Quality | None:
        """None if there is no reference, or if it computes as the standard does.

        Another checkpoint is always checked: as a nightly job's champion, it may have changed since its reference.
        """
        if self.reference is None or (
            candidate.arithmetic == self.source.arithmetic and not candidate.config.checkpoint
        ):
            return None
        return await replica.quality(self.reference, self.tolerance)

    def refuse_if_damaged(self, quality: Quality | None, needs_proof: bool) -> None:
        if quality is None and self.reference is None and needs_proof:
            evidence = "It has other weights or lower precision, and the baseline gave no answers to compare with."
        elif quality and not quality.passed:
            evidence = (
                f"Its answers differ from the baseline's by {quality.distance:.3f} "
                f"({quality.method.replace('_', ' ')}), and --quality-tolerance allows {self.tolerance:g}."
            )
        else:
            return
        raise LaunchError(
            Finding(Cause.QUALITY, evidence, "Keep the baseline's precision, or raise --quality-tolerance.")
        )


def needs_reference(setup: Setup, source: Trial) -> bool:
    own = setup.domain.candidate(source.config).arithmetic
    return setup.quality_prompts is not None and any(each.arithmetic != own for each in setup.domain.nearby())


async def make_reference(setup: Setup, replica: Replica) -> Reference | None:
    calibrate = not all(ENGINES[name].always_scores for name in setup.domain.spaces)
    return await replica.reference(setup.quality_prompts or [], calibrate)
