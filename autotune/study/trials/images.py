"""What the search showed of each rival --image."""

from autotune.records import Trial
from autotune.store.journal import Journal
from autotune.study.prepare.images import image_left_out


def flag_images(journal: Journal) -> None:
    """Says how each rival image did. What an earlier run of the study said of them is out of date."""
    for name, installed in journal.manifest.images.items():
        journal.retract(key := f"image {name}")
        if fate := _fate(name, installed.version, journal.trials):
            journal.remark(fate, key)


def _fate(name: str, version: str, every: list[Trial]) -> str | None:
    trials = [trial for trial in every if trial.config.image == name]
    if best := max((trial for trial in trials if trial.score), key=lambda trial: trial.score or 0, default=None):
        same = [each for each in every if each.config.engine == best.config.engine]
        if not (first := max((each.score or 0 for each in same if not each.config.image), default=0)):
            return None
        return (
            f"--image {name} ({best.config.engine} {version}) scored {(best.score or 0) / first:.2f}x the best of the "
            f"first image in the search (trial {best.number}). No relaunch checked that ratio."
        )
    for trial in trials:
        if trial.failure:
            return f"--image {name} failed (trial {trial.number}). {trial.failure.evidence}"
    if any(trial.probes for trial in trials):
        return f"--image {name} broke the limits at every load."
    return image_left_out(name, "the search ended before its turn")
