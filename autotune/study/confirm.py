"""The race between the baseline and a finalist, in rounds of fresh launches, until the verdict is clear."""

import math
from dataclasses import dataclass
from typing import Literal

from autotune.bench.base import NoRoom
from autotune.records import Blame, Gain, Trial
from autotune.search.optimizer import Optimizer
from autotune.study import verdict
from autotune.study.arm import Arm, slowdown
from autotune.study.budget import OutOfTime
from autotune.study.relaunch import Relauncher
from autotune.study.verdict import WELL_AHEAD

_FINALISTS = 3
_FAILED_LAUNCHES = 3  # In a row, after which an arm is given up.
_WITHOUT_A_RIVAL = 2  # The launches that show that only one side meets the limits.
_SUSPECT_LAUNCHES = 3
_CONTENTION = 1.1  # Neighbours that move a throughput by this much make launches side by side unfair.

Ending = Literal["won", "won_alone", "lost", "broke", "baseline_broke", "budget", "no_gpu", "environment"]


@dataclass(frozen=True)
class Finish:
    """How a race ended."""

    ending: Ending
    rival: Arm
    baseline: Arm | None
    gain: Gain | None


class Confirmation:
    def __init__(self, relauncher: Relauncher, optimizer: Optimizer) -> None:
        self._relauncher, self._optimizer, self._journal = relauncher, optimizer, relauncher.journal
        self._arms: dict[int, Arm] = {}
        self.baseline = self.arm(baseline) if (baseline := self._journal.baseline) else None

    @property
    def loads(self) -> dict[int, float]:
        return {number: arm.best.load for number, arm in self._arms.items() if arm.best}

    def arm(self, trial: Trial) -> Arm:
        """With the fresh launches that it has had since the search ended."""
        key = trial.config, self._journal.next_trial
        launches = [each for each in self._journal.confirmations if (each.config, each.after_trials) == key]
        elasticity = self._optimizer.elasticity(trial.config, trial.best) if trial.best else None
        goal, shape = self._optimizer.goal, self._optimizer.domain.candidate(trial.config).fit.shape
        is_unbounded = goal.open_loop or self._optimizer.domain.lengths.think_s
        most_users = math.inf if is_unbounded else 2 * shape.batch * shape.dp
        return self._arms.setdefault(trial.number, Arm(trial, goal, launches, elasticity, most_users))

    async def race(self, finalists: list[Trial]) -> Finish | None:
        """The first finalist. Another gets its turn if that one broke, or lost while the other is well ahead."""
        finish = None
        for place, trial in enumerate(finalists[:_FINALISTS]):
            to_beat = self.baseline.best.score if self.baseline and self.baseline.best else 0
            if (
                finish
                and finish.ending != "broke"
                and (finish.ending != "lost" or (trial.score or 0) < WELL_AHEAD * to_beat)
            ):
                break
            share = verdict.LATER_FINALIST_SHARE if place else 1
            finish = await _Race(self._relauncher, self.baseline, self.arm(trial), share).run()
        return finish

    async def recheck_baseline(self) -> None:
        """A champion that seems to have slowed down is relaunched even with no rival."""
        for _ in range(_SUSPECT_LAUNCHES - len(self.baseline.served) if self.baseline else 0):
            assert self.baseline
            await self._relauncher.relaunch([(self.baseline, None)], _next_round(self._journal.confirmations))


class _Race:
    def __init__(self, relauncher: Relauncher, baseline: Arm | None, rival: Arm, alpha_share: float) -> None:
        self._relauncher, self._bench, self._journal = relauncher, relauncher.bench, relauncher.journal
        self._baseline, self._rival, self._share = baseline, rival, alpha_share
        self._noise = verdict.CPU_NOISE if relauncher.setup.on_cpu else verdict.GPU_NOISE
        self._arms = [rival, baseline] if baseline else [rival]
        # Failures of an earlier run say nothing of whether the environment works now.
        self._first_launch = self._journal.next_confirmation

    async def run(self) -> Finish:
        try:
            for _ in range(3 * verdict.MAX_ROUNDS):
                if ending := self._ending():
                    return self._finish(ending)
                await (self._check_whole() if self._leads() else self._round())
        except (OutOfTime, NoRoom) as halt:  # A round that was cut short is judged on what it has.
            return self._finish(self._ending() or ("no_gpu" if isinstance(halt, NoRoom) else "budget"))
        return self._finish("environment")

    async def _round(self) -> None:
        round_, rounds = _next_round(self._journal.confirmations), self._rounds()
        if self._can_share():
            seats = [(arm, (place + rounds) % 2) for place, arm in enumerate(self._arms)]
            await self._relauncher.relaunch(seats, round_, self._rival, self._is_settled)
            baseline = self._baseline
            if baseline and slowdown(baseline.goal, [baseline.trial], baseline.served) > _CONTENTION:
                self._stop_sharing()
            return
        # In the order AB, BA, AB, so that a steady drift cancels. A resumed study makes up what is missing.
        owed = [arm for arm in (self._arms[::-1] if rounds % 2 else self._arms) if len(arm.served) <= rounds]
        for arm in owed:
            await self._relauncher.relaunch([(arm, None)], round_, self._rival)

    def _is_settled(self) -> bool:
        """Whether the round can end. The rival's load is then refined on all the GPUs, where it will be deployed."""
        return self._baseline is not None and self._baseline.is_at_its_best and self._leads()

    async def _check_whole(self) -> None:
        """Its own replicas may be worse neighbours than the baseline's were."""
        await self._relauncher.relaunch([(self._rival, None)], _next_round(self._journal.confirmations))
        *shared, whole = self._rival.served
        if not whole.side_by_side and slowdown(self._rival.goal, shared, [whole]) > _CONTENTION:
            self._stop_sharing()

    def _can_share(self) -> bool:
        fits = all(self._bench.replicas(arm.trial.gpus_per_replica, half) for arm in self._arms for half in (0, 1))
        was_unfair = any(launch.state == "dropped" for arm in self._arms for launch in arm.launches)
        return len(self._arms) > 1 and fits and not was_unfair

    def _stop_sharing(self) -> None:
        self._journal.note("Neighbouring replicas changed each other's speed, so the two sides took turns on all GPUs.")
        for launch in (launch for arm in self._arms for launch in arm.served if launch.side_by_side):
            launch.state = "dropped"
            self._journal.save(launch)

    def _rounds(self) -> int:
        return min(len(arm.served) for arm in self._arms if arm is self._rival or not _never_runs(arm))

    def _ending(self) -> Ending | None:
        rival, baseline, rounds = self._rival, self._baseline, self._rounds()
        if _is_broken(rival) or (rival.is_infeasible and len(rival.served) >= _WITHOUT_A_RIVAL):
            return "broke"
        if self._leads() and any(not launch.side_by_side for launch in rival.served):
            return "won" if baseline and baseline.best else "won_alone"
        for arm in self._arms:
            last = [launch for launch in arm.launches if launch.number >= self._first_launch][-_FAILED_LAUNCHES:]
            if len(last) == _FAILED_LAUNCHES and all(launch.failure for launch in last) and not _never_runs(arm):
                if any(launch.blame is Blame.ENVIRONMENT for launch in last):
                    return "environment"
                return "broke" if arm is rival else "baseline_broke"
        comparison = self._comparison()
        is_over = rounds >= verdict.MAX_ROUNDS or (comparison and comparison.is_futile(rounds))
        return "lost" if is_over and not self._leads() else None

    def _leads(self) -> bool:
        rival, baseline, rounds = self._rival, self._baseline, self._rounds()
        if rival.best is None or not rounds:
            return False
        if baseline is None or _never_runs(baseline) or baseline.is_infeasible:
            is_plain = not (baseline and baseline.curve) or self._plainly_breaks(baseline)
            return rounds >= _WITHOUT_A_RIVAL and is_plain
        if (comparison := self._comparison()) is None:
            return False
        margin = comparison.margin(self._alpha())
        if rounds == 1:  # No noise may explain it, and the search's own two launches must have shown it too.
            margin = max(margin, verdict.FAR_GAIN)
            if not baseline.trial.score or (rival.trial.score or 0) < WELL_AHEAD * baseline.trial.score:
                return False
        return comparison.ratio > max(margin, verdict.LEAST_GAIN) and baseline.trails(rival, margin)

    def _plainly_breaks(self, baseline: Arm) -> bool:
        """Whether more than noise puts it over the limits that its rival keeps."""
        mine, theirs = (verdict.Samples([[1.0]] * len(arm.served)) for arm in (baseline, self._rival))
        margin = (
            verdict.compare(mine, theirs, self._noise, prior_freedom=1e6).margin(self._alpha())
            if baseline.served
            else 1
        )
        return self._rival.best is not None and baseline.curve[0].excess > margin * self._rival.best.excess

    def _comparison(self) -> verdict.Comparison | None:
        before = self._baseline and self._baseline.samples(generous=True)
        after = self._rival.samples(generous=False)
        return verdict.compare(before, after, self._noise) if before and after else None

    def _alpha(self) -> float:
        return self._share * verdict.ALPHAS[min(max(self._rounds(), 1), verdict.MAX_ROUNDS) - 1]

    def _finish(self, ending: Ending) -> Finish:
        comparison = self._comparison()
        return Finish(ending, self._rival, self._baseline, comparison.gain(self._alpha()) if comparison else None)


def _next_round(launches: list[Trial]) -> int:
    return 1 + max((launch.round or launch.number + 1 for launch in launches), default=0)


def _never_runs(arm: Arm) -> bool:
    """Whether it failed by its own fault in the search and in two fresh launches, and never served anything."""
    launches = [arm.trial, *arm.launches]
    if any(probe.requests_ok for launch in launches for probe in launch.probes):
        return False
    return sum(launch.blame is Blame.CONFIGURATION for launch in launches) > _WITHOUT_A_RIVAL


def _is_broken(arm: Arm) -> bool:
    """Whether its replicas fail by their own fault too often for chance: twice or more, and half of them."""
    own = sum(each.blame is not Blame.ENVIRONMENT for launch in arm.launches for each in launch.mishaps)
    started = sum(len(launch.devices) / launch.gpus_per_replica for launch in arm.launches)
    return own >= 2 and 2 * own >= started
