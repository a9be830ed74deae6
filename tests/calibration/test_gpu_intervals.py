import pytest

from costmodel.calibration.gpu.intervals import Trial, coverage, spreads_of
from costmodel.calibration.gpu.public_data import ModelTiming
from costmodel.estimator.confidence import HostPart
from costmodel.timing.model import Host


def test_the_slower_of_device_and_host_sets_each_end_of_the_band():
    band, host = (0.8, 1.25), (2.0, 3.0)
    assert HostPart(10.0, 0.0, 1.0).interval_s(band, host) == (8, 12.5)
    assert HostPart(10.0, 9.0, 10.0).interval_s(band, host) == (5, 30)
    assert HostPart(10.0, 2.0, 10.0).interval_s(band, host) == (6.4, 30)


def trial(measured_s, times, host):
    return Trial(ModelTiming("model", "card", 1, {}, measured_s, {}), times, host, None)


def test_each_band_is_the_narrowest_that_holds_most_rows():
    """One row of each is far off, and hosts are up to twice as slow but only a fifth faster."""
    waiting, busy = HostPart(1.0, 0.9, 1.0), HostPart(1.0, 0.0, 0.0)
    launched = [trial(s, waiting, Host(1.0, interprets=True)) for s in (0.84, *[1.0] * 17, 1.99, 9.0)]
    replayed = [trial(s, busy, Host(replays=True)) for s in (*[1.0] * 8, 1.29, 9.0)]
    spreads = spreads_of([1.02], [1.03], launched + replayed)
    assert spreads.unknown_host == (1.2, 2.0) and spreads.engine == 1.3
    assert coverage(launched + replayed, spreads) == pytest.approx(28 / 30)
