"""What casts doubt on a result, as warnings that go with it."""

from autotune.records import Outcome
from autotune.store.journal import Journal

_DRIFT = 1.15
_SATURATED_HOST = 0.97


def flag_doubts(journal: Journal, outcome: Outcome, least_requests: int) -> None:
    """What an earlier run of the study found doubtful is out of date."""
    for key, text in _doubts(journal, outcome, least_requests).items():
        journal.note(text, key) if text else journal.retract(key)


def _doubts(journal: Journal, outcome: Outcome, least_requests: int) -> dict[str, str | None]:
    winner, baseline = journal.numbered(outcome.winner), journal.baseline
    launches = journal.trials + journal.confirmations
    seen = [launch.best.telemetry for launch in launches if launch.best]
    own = [launch for launch in launches if winner and launch.config == winner.config]
    probes = [launch.best for launch in own if launch.best]
    promise = outcome.promises.get(winner.number, winner.promise) if winner else None
    # A busy GPU sits at its power cap by design.
    throttled = ", ".join(sorted({reason for each in seen for reason in each.throttled} - {"power cap"}))
    crashes = sum(len(launch.crashed_at) or sum(each.is_crash for each in launch.mishaps) for launch in own)
    scores = [each.capacity.score for each in launches if baseline and each.config == baseline.config and each.capacity]
    drift = max((one.low / other.high for one in scores for other in scores if other.value), default=1)
    of_the_client = [note for probe in probes for note in probe.notes if note.startswith("The client")]
    doubts = {
        "throttled": throttled
        and f"The GPUs were throttled ({throttled}), so figures may be low. Check cooling and power.",
        "other processes": any(each.other_processes for each in seen)
        and "Another process used the GPUs during the study, so figures may be low. Run it again on idle GPUs.",
        "busy host": journal.manifest.gpus  # An engine on the CPU takes every core by itself.
        and any((probe.telemetry.host_busy or 0) > _SATURATED_HOST for probe in probes)
        and "Every core was busy while the winner was measured, so figures may be low. Run it again on an idle host.",
        "busy client": of_the_client and of_the_client[-1],
        "drift": drift > _DRIFT
        and "The baseline's speed changed between its launches by more than noise explains, so the host is not steady.",
        "crashes": crashes
        and f"The winner's engine died {'once' if crashes == 1 else f'{crashes} times'} under load, and may do so in "
        "production. See the study's logs.",
        "few requests": promise
        and promise.requests < least_requests
        and f"The promise rests on only {promise.requests} real requests, so it is cautious. Raise --budget.",
        "not reproduced": promise
        and not promise.reproduced
        and "The simulation of the engine did not reproduce the winner's requests, so they were measured for longer. "
        "The promise rests on their real latencies, and estimates for other loads and limits are rough.",
    }
    return {key: text if isinstance(text, str) else None for key, text in doubts.items()}
