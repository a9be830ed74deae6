"""Our list of onnxruntime's kernels against those that the installed onnxruntime really runs.

    python -m benchmarks.onnxruntime_kernels DATA [--only NAME ...] [--cache FOLDER] [--differences]

DATA/graphs holds .onnx files, each with an optional NAME.json of the `shapes` and `values` to use. The light
models of the onnx wheel are added. A kernel matches if its operator and its first output's shape do.
The last column estimates the graph that onnxruntime saved after optimising, which should change nothing.
"""

import argparse
import json
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import costmodel
from benchmarks.models import bindings_of, model_files
from costmodel.calibration.cpu.datasheet import host_device
from costmodel.measuring.runnable_model import prepare

Signature = tuple[str, tuple[int, ...]]


class Score(NamedTuple):
    missing: Counter[Signature]
    extra: Counter[Signature]
    time_share: float


def record(path: Path, optimised: Path) -> list[tuple[str, list[int], int]]:
    """Run the model once for each kernel's (operator, output shape, microseconds), and save its graph."""
    runnable = prepare(path, **bindings_of(path)).runnable
    weights = optimised.with_suffix(".weights")
    session = runnable.open(
        config={"session.optimized_model_external_initializers_file_name": weights.name},
        optimized_model_filepath=str(optimised),
        enable_profiling=True,
        profile_file_prefix=str(runnable.path),
    )
    weights.unlink(missing_ok=True)
    session.run()
    events = json.loads(Path(session.native.end_profiling()).read_text())
    return [
        (args["op_name"], next(iter(outputs[0].values())) if outputs else [], event["dur"])
        for event in events
        if event["name"].endswith("_kernel_time") and (args := event["args"])["op_name"] not in ("If", "Loop")
        for outputs in [args["output_type_shape"]]
    ]


def score(real: list[tuple[str, list[int], int]], estimate: costmodel.Estimate) -> Score:
    ours: Counter[Signature] = Counter()
    for kernel in estimate.kernels.itertuples():
        ours[kernel.op, kernel.output_shapes[0]] += kernel.repeats
    theirs: Counter[Signature] = Counter()
    times: Counter[Signature] = Counter()
    for op, shape, microseconds in real:
        theirs[op, tuple(shape)] += 1
        times[op, tuple(shape)] += microseconds
    missing = theirs - ours
    lost = sum(times[signature] * count / theirs[signature] for signature, count in missing.items())
    return Score(missing, ours - theirs, 1 - lost / max(times.total(), 1))


def report(path: Path, cache: Path, host: costmodel.Device, differences: bool) -> None:
    optimised, recording = cache / path.name, cache / f"{path.stem}.json"
    if not recording.exists():
        recording.write_text(json.dumps(record(path, optimised)))
    real = json.loads(recording.read_text())
    found, again = (
        score(real, costmodel.estimate(graph, host, runtime="onnxruntime", **bindings_of(path)))
        for graph in (path, optimised)
    )
    print(
        f"{path.stem:32}{len(real):8}{found.missing.total():8}{found.extra.total():6}{found.time_share:14.1%}"
        f"{again.missing.total():7} /{again.extra.total():4}"
    )
    for label, kernels in [("missing", found.missing), ("extra", found.extra)] if differences else ():
        for (op, shape), count in sorted(kernels.items()):
            print(f"    {label:8}{count:4} {op} {list(shape)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the names of the models to run")
    parser.add_argument("--cache", type=Path, help="keep onnxruntime's answers here for the next time")
    parser.add_argument("--differences", action="store_true", help="list the kernels that do not match")
    args = parser.parse_args()
    paths = model_files(args.data)
    host = host_device("host")
    print(f"{'model':32}{'kernels':>8}{'missing':>8}{'extra':>6}{'time matched':>14}{'optimised':>13}")
    with TemporaryDirectory() as scratch:
        cache = args.cache or Path(scratch)
        cache.mkdir(exist_ok=True)
        for path in paths:
            if any(part in path.stem for part in args.only):
                try:
                    report(path, cache, host, args.differences)
                except costmodel.CostModelError as error:
                    print(f"{path.stem:32}{error}")


if __name__ == "__main__":
    main()
