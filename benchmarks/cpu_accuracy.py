"""Calibrate this machine, then set predicted against measured latency for real models.

    python -m benchmarks.cpu_accuracy DATA [--spec SPEC.toml] [--csv FILE]

Run it with nothing else running; it takes about ten minutes and 12 GB. The calibration sees only
synthetic kernels. Models are timed round-robin, and each keeps its fastest run.
"""

import argparse
import warnings
from pathlib import Path
from typing import NamedTuple

import pandas as pd

import costmodel
from benchmarks.models import bindings_of, model_files
from costmodel.measuring.runnable_model import prepare

#: Their sizes depend on the weights, which the files lack.
LEFT_OUT = ("piper_ljspeech", "kokoro_fp32")
QUANTISED = ("minilm_int8", "minilm_q4", "smollm2_int4_decode")
HALF_PRECISION = ("minilm_fp16",)
LONGEST_S, SMALL_MACS = 1.0, 2e9
#: Many short turns, so that each model meets a quiet moment of a shared machine.
ROUNDS = 20
#: A short model needs several runs to fill the caches again after the others.
SHORTEST_TURN_S = 0.08
TARGETS = {"float32": 0.08, "two threads": 0.12, "batch 8": 0.12, "quantised and decode": 0.12}
#: Otherwise the idle threads of one session spin on while the next is timed.
CONFIG = {"session.force_spinning_stop": "1"}


class Case(NamedTuple):
    group: str
    path: Path
    bindings: dict
    threads: int

    def estimate(self, spec):
        return costmodel.estimate(self.path, spec, threads=self.threads, **self.bindings)


def cases_of(data):
    for path in model_files(data):
        if path.stem in LEFT_OUT:
            continue
        bindings = bindings_of(path)
        if path.stem in QUANTISED + HALF_PRECISION:
            yield Case("quantised and decode" if path.stem in QUANTISED else "float16", path, bindings, 1)
            continue
        yield Case("float32", path, bindings, 1)
        yield Case("two threads", path, bindings, 2)
        if "batch" in bindings and costmodel.estimate(path, "t4", runtime="plain", batch=1).macs < SMALL_MACS:
            yield Case("batch 8", path, {"batch": 8}, 1)


def turn(session):
    times = []
    while sum(times) < SHORTEST_TURN_S:
        times.append(session.time_s())
    return times


def fastest_s(cases):
    """By index, for the cases that take at most LONGEST_S."""
    sessions = {}
    for index, case in enumerate(cases):
        session = prepare(case.path, **case.bindings).runnable.open(case.threads, config=CONFIG)
        if session.time_s() <= LONGEST_S or session.time_s() <= LONGEST_S:
            sessions[index] = session
    times = {index: [] for index in sessions}
    for _ in range(ROUNDS):
        for index, session in sessions.items():
            times[index] += turn(session)
    return {index: min(runs) for index, runs in times.items()}


def measured(cases):
    """Pairs of a case and its time. One thread count's sessions are in memory at a time."""
    for threads in (1, 2):
        some = [case for case in cases if case.threads == threads]
        yield from ((some[index], time_s) for index, time_s in fastest_s(some).items())


def table_of(timed, spec):
    rows = []
    for case, time_s in timed:
        est = case.estimate(spec)
        low, high = est.interval_s or (0, 0)
        rows.append((case.group, case.path.stem, est.macs, time_s, est.latency_s, low <= time_s <= high))
    table = pd.DataFrame(rows, columns=["group", "model", "macs", "measured_s", "predicted_s", "covered"])
    return table.assign(error=table["predicted_s"] / table["measured_s"] - 1)


def one_rate_error(rows):
    """The mean error of MACs over the one rate that suits these very measurements best."""
    rates = rows["macs"] / rows["measured_s"]
    return min((rates / rate - 1).abs().mean() for rate in rates)


def show(table):
    errors = table.pivot(index="model", columns="group", values="error")
    print(errors.to_string(float_format="{:+.1%}".format, na_rep=""))
    print(f"\n{'':<22}{'models':>7}{'mean':>8}{'target':>8}{'one rate':>10}{'covered':>9}  worst")
    for group, rows in table.groupby("group", sort=False):
        worst = rows.loc[rows["error"].abs().idxmax()]
        target = f"{TARGETS[group]:.0%}" if group in TARGETS else ""
        print(
            f"{group:<22}{len(rows):>7}{rows['error'].abs().mean():>8.1%}{target:>8}"
            f"{one_rate_error(rows):>10.1%}{rows['covered'].mean():>9.0%}  {worst.model} {worst.error:+.1%}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--spec", help="an earlier calibration of this machine")
    parser.add_argument("--csv", type=Path, help="write a row for each model and setting")
    arguments = parser.parse_args()
    spec = costmodel.device(arguments.spec) if arguments.spec else costmodel.calibrate(save=False)
    print(f"{spec.fitted.cpu}, {spec.vector_bits} bits, {spec.fitted.runtime}, noise {spec.fitted.noise:.1%}")
    warnings.simplefilter("ignore")
    table = table_of(measured(list(cases_of(arguments.data))), spec)
    show(table)
    if arguments.csv:
        table.to_csv(arguments.csv, index=False, float_format="%.4g")


if __name__ == "__main__":
    main()
