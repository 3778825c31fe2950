"""The baseline and a finalist take turns on all the GPUs, until the verdict is clear."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal

from msgspec.structs import replace

from autotune.bench.base import NoRoom
from autotune.estimates import PROMISE_Z, Estimate, expected_excess, is_worth
from autotune.records import Blame, Gain, Outcome, Trial
from autotune.study.budget import OutOfTime
from autotune.study.confirm import verdict
from autotune.study.confirm.relaunch import Arm, Relauncher
from autotune.study.confirm.verdict import WELL_AHEAD, Standing

_FINALISTS = 3
_FAILED_LAUNCHES = 3  # In a row, after which an arm is given up.
_SUSPECT_LAUNCHES = 3

Ending = Literal["won", "won_alone", "lost", "broke", "baseline_broke", "budget", "no_gpu", "environment"]


@dataclass(frozen=True)
class Finish:
    """How a race ended."""

    ending: Ending
    rival: Arm
    gain: Gain | None


class Confirmation:
    def __init__(self, relauncher: Relauncher) -> None:
        self._relauncher, self._journal = relauncher, relauncher.journal
        self._arms: dict[int, Arm] = {}
        self.baseline = self.arm(baseline) if (baseline := self._journal.baseline) else None
        # Failures of an earlier run say nothing of whether the environment works now.
        self._first_launch = self._journal.next_confirmation
        # Of the last race, if there was one.
        self.finish: Finish | None = None

    def with_promises(self, outcome: Outcome) -> Outcome:
        """Also with what a later simulation of the winner needs."""
        appraiser, winner = self._relauncher.appraiser, self._journal.numbered(outcome.winner) or self._journal.baseline
        promises = {number: appraiser.promise(arm.served) for number, arm in self._arms.items() if arm.served}
        requests, gaps = appraiser.sample(winner) if winner else ([], [])
        if winner and outcome.verdict == "better":
            outcome = replace(outcome, gain=self._restated(outcome.gain, self.arm(winner)))
        return replace(outcome, promises=promises, requests=requests, gaps=gaps)

    def _restated(self, gain: Gain | None, winner: Arm) -> Gain | None:
        """With the launches that the winner had after the race, unless they show that the host has changed since."""
        if not (gain and winner.score and self.baseline and self.baseline.score):
            return gain
        ratio = winner.score.value / self.baseline.score.value
        return replace(gain, ratio=ratio) if gain.low < ratio < gain.high else gain

    def arm(self, trial: Trial) -> Arm:
        """With the fresh launches that it has had since the search ended."""
        key = trial.config, self._journal.next_trial
        launches = [each for each in self._journal.confirmations if (each.config, each.after_trials) == key]
        return self._arms.setdefault(trial.number, Arm(trial, launches))

    async def run(self, finalists: Callable[[float], list[Trial]]) -> None:
        """`finalists` gives those that beat a score. If one breaks, or loses, a promising next one gets a turn."""
        baseline = self.baseline
        if baseline and baseline.trial.score and not finalists(baseline.trial.score):
            # Keeping it is a claim too: the host may have been faster in its trial than in the others.
            with suppress(OutOfTime, NoRoom):
                while not baseline.served and not self._keeps_failing(baseline):
                    await self._relauncher.relaunch(baseline, lambda: True)
        ahead = finalists(baseline.to_beat if baseline else 0)
        for trial in ahead[:_FINALISTS]:
            is_promising = (trial.score or 0) >= WELL_AHEAD * (baseline.to_beat if baseline else 0)
            if self.finish and self.finish.ending not in ("broke", "lost" if is_promising else None):
                break
            self.finish = await self._finish(self.arm(trial))
        if self.finish and self.finish.ending == "won":
            self.finish = await self._rematch(self.finish, list(map(self.arm, ahead)))

    async def refine(self, winner: Trial) -> None:
        """Each further launch averages out some luck, and so raises the promise, unless the user has fixed the load."""
        if self._relauncher.appraiser.goal.load:
            return
        budget, arm = self._relauncher.budget, self.arm(winner)
        with suppress(OutOfTime, NoRoom):
            for _ in range(verdict.MAX_ROUNDS - len(arm.served)):
                count, error = len(arm.scores), arm.score.relative_error if arm.score else 0
                gain = PROMISE_Z * error * (1 - math.sqrt(count / (count + 1)))
                if not is_worth(gain, budget.launch_s(warm=True)):
                    return
                await self._relauncher.relaunch(arm, lambda: True)

    async def recheck_baseline(self, crowned: Estimate) -> None:
        """A champion that seems to have slowed down is relaunched, so that one unlucky launch is no regression."""
        with suppress(OutOfTime, NoRoom):
            for _ in range(_SUSPECT_LAUNCHES - len(self.baseline.served) if self.baseline else 0):
                assert self.baseline
                if self.baseline.score is None or not verdict.seems_slower(crowned, self.baseline.score):
                    return
                await self._relauncher.relaunch(self.baseline, lambda: True)

    async def _rematch(self, won: Finish, arms: list[Arm]) -> Finish:
        """Noise may have put two close trials in the wrong order. The likeliest gets a race, if that is worth it."""
        winner, budget, optimizer = won.rival, self._relauncher.budget, self._relauncher.appraiser.optimizer
        fresh, searched = winner.score, winner.searched
        assert fresh and searched
        # Half of what the winner has lost since the search was its luck there.
        fallen = math.log(searched.value / fresh.value) / 2

        def lead(arm: Arm) -> Estimate:
            found = optimizer.merit_over(arm.trial.config, winner.trial.config)
            return Estimate(found.value, math.hypot(found.error, searched.relative_error, fresh.relative_error))

        def worth(arm: Arm) -> float:
            ahead = lead(arm)
            return expected_excess(ahead.value + fallen, ahead.error**2 / math.hypot(ahead.error, fresh.relative_error))

        others = [each for each in arms if each is not winner]
        rival = max(others, key=lambda each: (bool(each.served), worth(each)), default=None)
        if rival is None or not (rival.served or is_worth(worth(rival), budget.launch_s())):
            return won
        finish = await self._finish(rival)
        is_ahead = rival.score and lead(rival).updated(verdict.log_ratio(fresh, rival.score)).value > 0
        return finish if finish.ending == "won" and is_ahead else won

    async def _finish(self, rival: Arm) -> Finish:
        ending, standing = await self._race(rival), self._standing(rival)
        return Finish(ending, rival, standing.gain if standing else None)

    async def _race(self, rival: Arm) -> Ending:
        """In the order AB, BA, AB, so that a steady drift cancels. The finalist's probes are brief until it has won."""
        try:
            for _ in range(6 * verdict.MAX_ROUNDS):
                if ending := self._ending(rival):
                    return ending
                arms = [each for each in (self.baseline, rival) if each and not each.never_runs]
                rounds = min(len(each.served) for each in arms)
                owed = [each for each in (arms[::-1] if rounds % 2 else arms) if len(each.served) == rounds]
                is_thorough = partial(self._has_won, rival) if owed[0] is rival else lambda: False
                await self._relauncher.relaunch(owed[0], is_thorough, launches_after=len(owed) - 1)
        except (OutOfTime, NoRoom) as halt:  # A round that was cut short is judged on what it has.
            return self._ending(rival) or ("no_gpu" if isinstance(halt, NoRoom) else "budget")
        return "environment"

    def _ending(self, rival: Arm) -> Ending | None:
        baseline, standing = self.baseline, self._standing(rival)
        if rival.is_broken or (len(rival.served) > 1 and not rival.scores[-1].value):
            return "broke"
        if self._has_won(rival):
            return "won" if standing else "won_alone"
        for arm in filter(None, (rival, baseline)):
            if self._keeps_failing(arm) and not arm.never_runs:
                if any(launch.blame is Blame.ENVIRONMENT for launch in arm.launches[-_FAILED_LAUNCHES:]):
                    return "environment"
                return "broke" if arm is rival else "baseline_broke"
        return "lost" if len(rival.served) >= verdict.MAX_ROUNDS or (standing and standing.is_lost) else None

    def _has_won(self, rival: Arm) -> bool:
        baseline, score = self.baseline, rival.score
        if standing := self._standing(rival):
            return standing.is_won
        if score is None or baseline is None or baseline.never_runs:
            return score is not None
        # The baseline broke the limits at every load, in the search and again, by more than chance explains.
        highs = [each.high for each in [*baseline.scores, *filter(None, [baseline.searched])]]
        return len(highs) > 1 and max(highs) < score.low

    def _standing(self, rival: Arm) -> Standing | None:
        """None until both have held a load in one round."""
        if (baseline := self.baseline) is None:
            return None
        searched, *rounds = (
            verdict.log_ratio(before, after) if before and after and before.value and after.value else None
            for before, after in [
                (baseline.searched, rival.searched),
                *zip(baseline.scores, rival.scores, strict=False),
            ]
        )
        return Standing.of(searched, list(filter(None, rounds))) if any(rounds) else None

    def _keeps_failing(self, arm: Arm) -> bool:
        last = [launch for launch in arm.launches if launch.number >= self._first_launch][-_FAILED_LAUNCHES:]
        return len(last) == _FAILED_LAUNCHES and all(launch.failure for launch in last)
