"""The text that rten prints with RTEN_TIMING set, with or without its tables by shape."""

import re
from pathlib import Path

from costmodel.profiles.kernel_times import Run, TimedKernel
from costmodel.profiles.profile import Profile
from costmodel.profiles.readers.events import MILLISECOND, profile_of_runs

_TIME = r"(\d+(?:\.\d+)?)"
_HEADER = re.compile(rf"\b(\d+) ops (?:finished|evaluated) in {_TIME} ?ms", re.IGNORECASE)
_OPERATOR = re.compile(rf"(\S.*?)\s{_TIME} ?ms\s+\(\s*(?:[\d.]+|NaN)%\)")
_SHAPE = re.compile(rf"((?:\[[\d, ]*\]|_|, )+)\s+(\d+)\s+{_TIME}\s+{_TIME}\s+\S+\s*(.*)")
_COUNTERS = {
    "pool_allocations": r"pool alloc\w{0,20}:? (\d+)",
    "pool_hits": r"pool.{0,80} hits:? (\d+)",
    "max_activation_bytes": r"max\w{0,20} activation\D{0,80}(\d+)(?![\d.]| ?[kmg]i?b)",
}
#: No row is longer, and searching a line takes more than its length.
_LONGEST_ROW = 2000
#: Each time is printed to a hundredth of a millisecond.
_ROUNDING_S = 0.005 * MILLISECOND


def recognises(text: str) -> bool:
    return bool(_HEADER.search(text))


def read(file: Path, text: str, warmup: int | None) -> Profile:
    parts = _HEADER.split(text)
    runs = [
        Run(float(total_ms) * MILLISECOND, _kernels(body))
        for total_ms, body in zip(parts[2::3], parts[3::3], strict=True)
    ]
    profile = profile_of_runs(file, runs, warmup, source="rten", runtime="rten")
    found = {name: re.search(pattern, parts[-1], re.IGNORECASE) for name, pattern in _COUNTERS.items()}
    profile.counters = {"ops_evaluated": int(parts[-3])} | {
        name: int(hit[1]) for name, hit in found.items() if hit
    }
    if not any(kernel.input_shapes for kernel in runs[-1].kernels):
        profile.notes += ("A row is an operator's total, not one call. RTEN_TIMING=by-shape=1 lists more.",)
    total_s, kernels = runs[-1].time_s or 0.0, runs[-1].kernels
    missing_s = total_s - sum(kernel.time_s for kernel in kernels)
    if missing_s > 0.01 * total_s + _ROUNDING_S * len(kernels):
        profile.notes += (f"The operators listed leave {missing_s / total_s:.0%} of the run unexplained.",)
    return profile


def _kernels(body: str) -> list[TimedKernel]:
    """A row an operator, or a row for each of its input shapes where those are listed."""
    operators: list[tuple[TimedKernel, list[TimedKernel]]] = []
    for line in (line.strip() for line in body.splitlines() if len(line) <= _LONGEST_ROW):
        if found := _OPERATOR.fullmatch(line):
            op = found[1].strip()
            operators.append((TimedKernel(op, float(found[2]) * MILLISECOND, op), []))
        elif operators and (found := _SHAPE.fullmatch(line)):
            operators[-1][1].append(_by_shape(operators[-1][0].op, found))
    return [kernel for whole, by_shape in operators for kernel in _covering(whole, by_shape)]


def _by_shape(op: str, found: re.Match[str]) -> TimedKernel:
    listed, count, _, total_ms, example = found.groups()
    shapes = tuple(tuple(map(int, re.findall(r"\d+", sizes))) for sizes in re.findall(r"\[.*?\]", listed))
    # The example names the row only where it is the one node behind it.
    name = example if example and int(count) == 1 else f"{op} {listed.strip()}"
    return TimedKernel(name, float(total_ms) * MILLISECOND, op, repeats=int(count), input_shapes=shapes)


def _covering(whole: TimedKernel, by_shape: list[TimedKernel]) -> list[TimedKernel]:
    rest_s = whole.time_s - sum(kernel.time_s for kernel in by_shape)
    if by_shape and rest_s <= _ROUNDING_S * (1 + len(by_shape) / 10):
        return by_shape
    return [*by_shape, TimedKernel(whole.name, rest_s, whole.op)]
