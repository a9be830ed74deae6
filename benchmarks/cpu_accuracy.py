"""Calibrate this machine, then set predicted against measured latency for real models.

    python -m benchmarks.cpu_accuracy DATA NETWORKS [--spec SPEC.toml] [--keep FOLDER] [--groups ...]

NETWORKS is the folder that `python -m benchmarks.cpu_networks` writes. Run it with nothing else running; it
takes about seven minutes and 3 GB. The calibration sees only synthetic kernels. Models are timed round-robin,
and each keeps its fastest run. Last, each x86-64 CPU of the catalog is refined on four models as they run on
this machine, and scored on the models of other families.
"""

import argparse
import math
import pickle
import warnings
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pandas as pd

import costmodel
from benchmarks.cpu_networks import KEPT_ASIDE
from benchmarks.models import bindings_of, model_files
from costmodel.measuring.other_processes import running_s
from costmodel.measuring.runnable_model import prepare

#: Their sizes depend on the weights, which the files lack; and float16 runs as casts around float32.
LEFT_OUT = ("piper_ljspeech", "kokoro_fp32", "minilm_fp16")
QUANTISED = ("minilm_int8", "minilm_q4", "smollm2_int4_decode")
MOST_MACS, MOST_MACS_IN_A_BATCH, MOST_WEIGHT_BYTES = 9e9, 1e9, 4e8
#: Many short turns, so that each model meets a quiet moment of a shared machine.
ROUNDS = 10
#: In memory at a time.
MOST_SESSIONS = 16
#: A short model needs several runs to fill the caches again after the others.
SHORTEST_TURN_S = 0.06
#: Otherwise the idle threads of one session spin on while the next is timed.
CONFIG = {"session.force_spinning_stop": "1"}
ONE_THREAD = ("networks", "networks kept aside", "classifiers, BERT, OCR")
GROUPS = (*ONE_THREAD, "quantised and decode", "batch 8", "two threads")
#: What `refine` learns from, and the models that are of one family with those.
TEACHERS = ("resnet18", "mobilenetv2_100", "vit_small_patch16_224", "minilm_fp32")
RELATIVES = "resnet|resnext|mobilenet|vit_|minilm|bert|fcn|deeplab|lraspp|temporal_shift|video_mae"


class Case(NamedTuple):
    group: str
    path: Path
    batch: int | None = None
    threads: int = 1

    @property
    def bindings(self):
        if self.group.startswith("networks"):
            return {}
        return {"batch": self.batch} if self.batch else bindings_of(self.path)

    def estimate(self, spec):
        return costmodel.estimate(graph_of(self.path), spec, threads=self.threads, **self.bindings)


@cache
def graph_of(path):
    return costmodel.load(path)


def cases_of(data, networks):
    for path in sorted(networks.glob("*.onnx")):
        yield Case(ONE_THREAD[path.stem.partition(".")[2] in KEPT_ASIDE], path)
    for path in model_files(data):
        if path.stem in LEFT_OUT:
            continue
        case = Case("quantised and decode" if path.stem in QUANTISED else ONE_THREAD[2], path)
        size = costmodel.estimate(graph_of(path), "t4", runtime="plain", **case.bindings)
        if size.macs > MOST_MACS or size.weight_bytes > MOST_WEIGHT_BYTES:
            continue
        yield case
        if path.stem not in QUANTISED:
            yield Case("two threads", path, threads=2)
        if "batch" in case.bindings and size.macs < MOST_MACS_IN_A_BATCH:
            yield Case("batch 8", path, batch=8)


def turn(session, threads):
    times = []
    while sum(times) < SHORTEST_TURN_S:
        times.append(running_s(session.run, threads))
    return times


def fastest_s(cases):
    parts = math.ceil(len(cases) / MOST_SESSIONS)
    return {case: s for part in range(parts) for case, s in in_turns(cases[part::parts]).items()}


def in_turns(cases):
    sessions = {
        case: prepare(case.path, **case.bindings).runnable.open(case.threads, config=CONFIG) for case in cases
    }
    times = {case: [] for case in cases}
    for _ in range(ROUNDS):
        for case, session in sessions.items():
            times[case] += turn(session, case.threads)
    return {case: min(runs) for case, runs in times.items()}


def table_of(times_s, spec):
    rows = []
    for case, time_s in times_s.items():
        est = case.estimate(spec)
        low, high = est.interval_s or (0, 0)
        rows.append((case.group, case.path.stem, est.macs, time_s, est.latency_s, low <= time_s <= high))
    table = pd.DataFrame(rows, columns=["group", "model", "macs", "measured_s", "predicted_s", "covered"])
    return table.assign(error=table["predicted_s"] / table["measured_s"] - 1)


def one_rate_error(rows):
    """The mean error of MACs over the one rate that suits these very measurements best."""
    rates = rows["macs"] / rows["measured_s"]
    return min((rates / rate - 1).abs().mean() for rate in rates)


def worst(rows):
    row = rows.loc[rows["error"].abs().idxmax()]
    return f"{row.model} {row.error:+.1%}"


def show(table):
    errors = table.pivot(index="model", columns="group", values="error")
    print(errors.to_string(float_format="{:+.1%}".format, na_rep=""))
    print(f"\n{'':<24}{'models':>7}{'mean':>8}{'one rate':>10}{'covered':>9}  worst")
    for group, rows in table.groupby("group", sort=False):
        print(
            f"{group:<24}{len(rows):>7}{rows['error'].abs().mean():>8.1%}"
            f"{one_rate_error(rows):>10.1%}{rows['covered'].mean():>9.0%}  {worst(rows)}"
        )


def show_refined(times_s, profiles, names):
    single = [case for case in times_s if case.group in ONE_THREAD]
    related = pd.Series([case.path.stem for case in single]).str.contains(RELATIVES)
    others = {case: times_s[case] for case, is_related in zip(single, related, strict=True) if not is_related}
    print(f"\nRefined on {', '.join(TEACHERS)}; scored on {len(others)} models of other families")
    print(f"{'':<24}{'before':>8}{'after':>8}{'kept aside':>12}{'its own guess':>15}{'covered':>9}  worst")
    for name in names:
        better = costmodel.refine(name, [costmodel.compare(c.estimate(name), p) for c, p in profiles.items()])
        before, after = table_of(others, name), table_of(others, better)
        aside = after[after["group"] == ONE_THREAD[1]]
        print(
            f"{name:<24}{before['error'].abs().mean():>8.1%}{after['error'].abs().mean():>8.1%}"
            f"{aside['error'].abs().mean():>12.1%}{better.refined.left_out_model_error:>15.1%}"
            f"{after['covered'].mean():>9.0%}  {worst(after)}",
            flush=True,
        )


def kept(folder, name, measure):
    """What `measure` gives, or gave in an earlier run that had the same folder."""
    if folder is None:
        return measure()
    if not (path := folder / f"{name}.pickle").exists():
        folder.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(measure()))
    return pickle.loads(path.read_bytes())


def main():
    x86 = [name for name in costmodel.devices().index if "avx2" in costmodel.device(name).isa]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("networks", type=Path)
    parser.add_argument("--spec", help="an earlier calibration of this machine")
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument("--refine", nargs="*", default=x86, help="the CPUs to refine")
    parser.add_argument("--keep", type=Path, help="a folder for the timings, to score them again later")
    arguments = parser.parse_args()
    spec = costmodel.device(arguments.spec) if arguments.spec else costmodel.calibrate(save=False)
    print(f"{spec.fitted.cpu}, {spec.vector_bits} bits, {spec.fitted.runtime}, noise {spec.fitted.noise:.1%}")
    warnings.simplefilter("ignore")
    cases, times_s = list(cases_of(arguments.data, arguments.networks)), {}
    for group in arguments.groups:
        members = [case for case in cases if case.group == group]
        times_s |= kept(arguments.keep, group, lambda members=members: fastest_s(members))
    show(table_of(times_s, spec))
    if arguments.refine:
        teachers = [case for case in cases if case.group in ONE_THREAD and case.path.stem in TEACHERS]
        profiles = kept(
            arguments.keep, "profiles", lambda: [costmodel.measure(c.path, **c.bindings) for c in teachers]
        )
        show_refined(times_s, dict(zip(teachers, profiles, strict=True)), arguments.refine)


if __name__ == "__main__":
    main()
