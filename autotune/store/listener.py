"""The events of a running study. Each is told once its records are up to date."""

from autotune.records import Finding, Trial


class Listener:
    """This one does nothing with them. A `launch` is a trial of the search, or a confirmation."""

    def launching(self, launch: Trial) -> None:
        """Its engine is starting, or a running one is taking on its settings."""

    def started(self, launch: Trial) -> None:
        """Its engine answers."""

    def probed(self, launch: Trial) -> None:
        """Its last probe is new."""

    def stumbled(self, launch: Trial, failure: Finding) -> None:
        """A trial that will be launched again, or a confirmation that lost one of its replicas."""

    def ended(self, launch: Trial) -> None:
        """With its score or its failure."""

    def warned(self, text: str) -> None:
        """Of something that the user may want to act on now. It is not stored."""

    def limits_derived(self) -> None:
        """The manifest has them."""
