import numpy as np
import pytest

import costmodel
from costmodel.calibration.cpu.datasheet import host_device
from costmodel.calibration.cpu.fitting import Observation, fit
from costmodel.calibration.cpu.host_cpu import all_probes
from costmodel.calibration.cpu.trials import Bench
from costmodel.timing.cpu.model import CpuModel
from costmodel.timing.model import Conditions, Host

pytest.importorskip("onnxruntime")
pytest.importorskip("scipy")


def test_host_says_how_to_make_a_calibration():
    with pytest.raises(costmodel.CostModelError, match="costmodel calibrate"):
        costmodel.estimate("resnet50", "host")


def test_a_short_calibration_is_saved_as_host_and_says_that_it_was_short():
    shares = []
    with pytest.warns(UserWarning) as doubts:
        spec = costmodel.calibrate(budget_s=2, progress=lambda share, _: shares.append(share))
    assert any("of the probes" in str(doubt.message) for doubt in doubts)
    assert costmodel.device("host") == spec and shares == sorted(shares) and shares[-1] == 1
    assert (
        spec.fitted.runtime.startswith("onnxruntime") and spec.fitted.threads == 1 and spec.fitted.residuals
    )
    est = costmodel.estimate("mobilenet_v2", "host")
    assert est.interval_s[0] < est.latency_s < est.interval_s[1]


def test_the_fit_recovers_a_machine_whose_products_are_slow():
    host = host_device("host")
    bench, observations = Bench(host), []
    for probe in [p for p in all_probes(blocked=True) if p.family in ("gemm", "loop")][::4]:
        trial = bench.open(probe, 1)
        model = CpuModel(host, Conditions(Host(), True, 1, trial.weight_bytes))
        times_s = [model.time(work).time_s * (3 if work.gemms else 1) for work in trial.works]
        time_ns = 1e9 * (trial.copies * sum(times_s) + model.run_overhead_s)
        observations.append(
            Observation(probe.family, trial.works, trial.copies, 1, trial.weight_bytes, time_ns)
        )
    assert np.median(abs(fit(host, observations).errors)) < 0.03


@pytest.mark.parametrize("options", [{"threads": 0}, {"threads": 10**6}, {"budget_s": -1}, {"device": "tpu"}])
def test_wrong_arguments_are_refused_by_name(options):
    with pytest.raises(costmodel.CostModelError, match=next(iter(options))):
        costmodel.calibrate(**options)
