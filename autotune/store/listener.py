"""The events of a running study. Each is told once its records are up to date."""

from autotune.records import Finding, Trial


class Listener:
    """This one does nothing with them. A `launch` is a trial of the search, or a confirmation."""

    def launching(self, launch: Trial) -> None:
        """Its engine is starting, or a running one is taking on its settings."""

    def started(self, launch: Trial) -> None:
        """Its engine is up, and answers requests."""

    def probed(self, launch: Trial) -> None:
        """A probe has ended, and is the last in `launch.probes`."""

    def stumbled(self, launch: Trial, failure: Finding) -> None:
        """A trial that will be launched again, or a confirmation that lost one of its replicas."""

    def ended(self, launch: Trial) -> None:
        """It has ended, with a score or a failure."""

    def warned(self, text: str) -> None:
        """A warning that the user may want to act on now. It is not stored."""

    def limits_derived(self) -> None:
        """The limits have been derived from the baseline, and are in the manifest."""
