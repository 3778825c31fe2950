import pytest

from autotune.measure.telemetry import POWER_WINDOW_S, Sampler, _Moment
from autotune.sizing.hardware import Reading


def sampled(window_s):
    """A GPU goes from 100 to 700 W as the window opens, and NVML gives the mean of the last second."""
    sampler = Sampler(None, gpus=[0])
    for at in (0, 0.125, 0.375, 0.875, 1.875, 2.875, 3.875):
        sampler._moments.append(_Moment(at, [Reading(0.9, 0.5, 70, 100 + 600 * min(at, 1), 1, [], [])], {}, 0.1))
    return sampler.over(0, window_s)


def test_power_leaves_out_the_readings_that_still_hold_idle_time():
    assert sampled(POWER_WINDOW_S).power_w == 700
    assert sampled(0.5).power_w is None
    assert sampled(0.5).gpu_busy == pytest.approx(0.9)
