"""The question that a study is asked, whichever bench it runs on."""

from dataclasses import dataclass

from autotune.estimates import Estimate
from autotune.records import Config
from autotune.search.domain import Domain
from autotune.spec.study import StudySpec
from autotune.store.result import Result


@dataclass(frozen=True)
class Prior:
    """What earlier nights found."""

    champion: Config
    # The champion's score when it was crowned. None if that was by another measure.
    score: Estimate | None
    # Earlier studies, each with how far things may have moved since.
    studies: list[tuple[Result, float]]


@dataclass(frozen=True)
class Setup:
    spec: StudySpec
    domain: Domain
    # None for a model without a tokenizer, whose quality cannot be checked.
    quality_prompts: list[list[int]] | None
    real_text: bool = False
    prior: Prior | None = None

    @property
    def on_cpu(self) -> bool:
        return next(iter(self.domain.spaces.values())).setting.card.is_cpu
