"""Whose fault a failed launch is, by its cause."""

import pytest

from autotune.errors import AutotuneError
from autotune.records import INSTALL_CAUSES
from tests.standin.world import Scripted, study

FLAVOURS = {"flavour": ["a", "b"]}


@pytest.mark.slow
@pytest.mark.parametrize("cause", INSTALL_CAUSES)
def test_what_the_install_lacks_stops_the_study_only_if_the_baseline_needs_it(cause):
    with pytest.raises(AutotuneError, match=cause):
        study(FLAVOURS, Scripted(fails=lambda launch, load: cause))

    world = Scripted(fails=lambda launch, load: cause if launch.flags.get("flavour") == "b" else None)
    result = study(FLAVOURS, world, nodes=(4,))
    assert result.trials[0].probes and not result.manifest.dropped_engines
    assert {trial.failure.cause for trial in result.trials if trial.failure} == {cause}
