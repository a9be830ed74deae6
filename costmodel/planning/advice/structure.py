"""Changes to the model itself, found in its graph and priced through the `edits` what-if."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from costmodel.common.errors import OptionError
from costmodel.common.rounding import ceil_div, round_up
from costmodel.common.units import percent, plural, seconds, size
from costmodel.ir.program import Program
from costmodel.ir.step import Step
from costmodel.ir.work import Kind
from costmodel.passes.composites import ATTENTION, is_decomposed_sdpa
from costmodel.passes.edits.attention import WrittenAttention, written_attentions
from costmodel.passes.edits.movement import COPYING_OPS, needless_transposes
from costmodel.passes.edits.resizing import sizes_that_follow
from costmodel.planning.advice.changes import RETRAIN, REWRITE, Change, Subject, Trial, examples

#: Tensor cores load 16 bytes at a time: so many 16-bit numbers. It is also a CPU's usual vector.
_MULTIPLE = 8
#: Below this, the same number is too often another axis's size by chance.
_LEAST_SIZE = 17
_MOST_GROWTH = 1.25
_TILE = 128
_MOST_TRIMMED = 0.1
#: Of each kind, only the weightiest candidates are estimated.
_MOST_TRIED = 4
_LEAST_SHARE = 0.01
_USUAL_ON_SCORES = ("Mul", "Div", "Add", "Sub", "Where", "Cast", "Reshape", "Identity", "Dropout", "Softmax")
_ADVICE_ON_COPIES = {
    "Transpose": "Keep one order of axes, in place of",
    "Concat": "Write the parts into one buffer, in place of",
    "Expand": "Broadcast, in place of",
    "Tile": "Broadcast, in place of",
    "Pad": "Let the next operator pad, in place of",
    "Slice": "Read the parts where they lie, in place of",
}


def structure_changes(subject: Subject) -> Iterator[Change]:
    yield from _sizes(subject)
    yield from _attention(subject)
    needless = list(needless_transposes(subject.program))
    if needless:
        yield _needless(needless)
    yield from _copies(subject, {step for steps in needless for step in steps})


# Sizes


def _sizes(subject: Subject) -> Iterator[Change]:
    users = _widths(subject)
    odd = [width for width in users if width % _MULTIPLE]
    followers: set[int] = set()
    # A width's multiples follow it, so it comes before them.
    for width in sorted(odd, key=lambda n: (any(n % m == 0 and n > m for m in odd), -users[n][0]))[
        :_MOST_TRIED
    ]:
        if width not in followers and (sizes := _padding(subject.program, width)):
            followers.update(sizes)
            steps = list(dict.fromkeys(step for old in sizes if old in users for step in users[old][1]))
            options = {"edits": {"resize": {width: sizes[width]}}}
            why = partial(_misaligned, subject, width, sizes, steps)
            text = f"Pad the size {width:,} to {sizes[width]:,}"
            yield Change("size", text, options, why, REWRITE, _names(steps), str(width), width > _TILE)
    ragged = [width for width in users if 0 < width % _TILE <= _MOST_TRIMMED * width]
    for width in sorted(ragged, key=lambda n: -users[n][0])[:_MOST_TRIED] if subject.device.sms else ():
        smaller, steps = width - width % _TILE, users[width][1]
        text, options = f"Trim the size {width:,} to {smaller:,}", {"edits": {"resize": {width: smaller}}}
        why, less_work = partial(_spilt, subject, width, smaller, steps), 1 - (smaller / width) ** 2
        if width not in followers:
            yield Change("size", text, options, why, RETRAIN, _names(steps), str(width), False, less_work)


def _widths(subject: Subject) -> dict[int, tuple[float, list[Step]]]:
    """The sizes of the weights that products read, with those products and their share of the time."""
    users: dict[int, list[Step]] = defaultdict(list)
    others = set(subject.trial.estimate.dims.values())
    for step in subject.program.steps:
        if step.folded or not (work := subject.work(step)).gemms:
            continue
        if conv := work.conv:
            others.update(conv.input, conv.output)
            widths = {conv.in_channels, conv.out_channels}
        else:
            widths = {work.gemms[0].n, work.gemms[0].k} if work.weight_bytes else set()
        for width in widths:
            users[width].append(step)
    shares = {width: subject.trial.share_of(steps) for width, steps in users.items()}
    return {
        width: (shares[width], steps)
        for width, steps in users.items()
        if width >= _LEAST_SIZE and width not in others and shares[width] >= _LEAST_SHARE
    }


def _padding(program: Program, width: int) -> dict[int, int]:
    """To the least multiple that the model's reshapes allow, with every size that then changes."""
    for padded in range(round_up(width, _MULTIPLE), int(width * _MOST_GROWTH) + 1, _MULTIPLE)[:64]:
        try:
            return sizes_that_follow(program, {width: padded})
        except OptionError:
            continue
    return {}


def _misaligned(
    subject: Subject, width: int, sizes: dict[int, int], steps: list[Step], before: Trial, after: Trial
) -> str:
    unit = "tensor cores load" if subject.device.has_tensor_cores else "vector units take"
    stored = {length for weight in subject.program.weights for length in weight.tensor.shape}
    following = sorted((old for old in sizes if old != width), key=lambda old: (old not in stored, old))[:3]
    others = ", ".join(f"{old:,} becomes {sizes[old]:,}" for old in following)
    return (
        f"{width} is no multiple of {_MULTIPLE}, which {unit} at a time. The products with it, "
        f"{examples(_names(steps))}, take {seconds(before.time_of(steps))}, and would take "
        f"{seconds(after.time_of(steps))}.{f' With it, {others}.' * bool(others)}"
    )


def _spilt(subject: Subject, width: int, smaller: int, steps: list[Step], before: Trial, after: Trial) -> str:
    slowest, sms = max(steps, key=lambda step: before.time_of([step])), subject.device.sms or 1
    gemm = subject.work(slowest).gemms[0]
    tiles = [gemm.batch * ceil_div(gemm.m, _TILE) * ceil_div(n, _TILE) for n in (width, smaller)]
    waves = f" {slowest.name} has {tiles[0]:,} tiles for {sms} SMs, which is {tiles[0] / sms:.2f} waves."
    return (
        f"{width} is just past a multiple of the {_TILE}-wide tile.{waves * (gemm.n == width)} The products "
        f"with it take {seconds(before.time_of(steps))}, and would take {seconds(after.time_of(steps))}."
    )


# Attention


def _attention(subject: Subject) -> Iterator[Change]:
    kernels = subject.trial.estimate.rows("kernels")
    products = {kernel.name for kernel in kernels if kernel.macs}
    apart = {node.name for node in subject.trial.estimate.rows("nodes") if node.kernel not in products}
    found = list(written_attentions(subject.program))
    unfused = [each for each in found if each.softmax.name in apart]
    if unfused:
        names = [each.softmax.name for each in unfused]
        options = {"edits": {"fuse_attention": len(unfused) == len(found) or names}}
        is_blocked = any(_obstacle(subject.program, each) for each in unfused)
        keeps_results = not any(_foreign_steps(each) for each in unfused)
        text, why = "Fuse attention into one kernel", partial(_unfused, subject, unfused)
        caution = REWRITE if keeps_results else RETRAIN
        yield Change("attention", text, options, why, caution, tuple(names), always=is_blocked)


def _foreign_steps(attention: WrittenAttention) -> list[Step]:
    return [step for step in attention.steps[1:-1] if step.op not in _USUAL_ON_SCORES]


def _obstacle(program: Program, attention: WrittenAttention) -> str:
    """What keeps every runtime from fusing it."""
    if foreign := _foreign_steps(attention):
        return f"{foreign[0].op} node {foreign[0].name} lies between its two products"
    if attention.returns_scores(program):
        return "its scores are an output of the graph, and a fused kernel never writes them"
    if readers := attention.other_readers(program):
        return f"{readers[0].op} node {readers[0].name} also reads its scores"
    if attention.softmax.attrs.get("axis", -1) not in (-1, len(attention.softmax.output.tensor.shape) - 1):
        return "its Softmax does not run along the last axis"
    return ""


def _runtime_limit(program: Program, attention: WrittenAttention, trial: Trial) -> str:
    runtime, found = trial.estimate.runtime, ATTENTION.at(program, attention.steps[-1])
    kernels = [k for k in trial.estimate.rows("kernels") if attention.steps[0].name in k.nodes and k.macs]
    if found is None:
        return "it is written in a form that no runtime's pattern knows"
    if runtime == "pytorch" and not is_decomposed_sdpa(found):
        return "eager PyTorch fuses only calls of scaled_dot_product_attention"
    if runtime in ("tensorrt", "pytorch-compile") and kernels and kernels[0].dtype in ("float32", "tf32"):
        return f"{runtime} does not fuse it in float32"
    return f"{runtime} has no pattern for this way of scaling and masking it"


def _unfused(subject: Subject, unfused: list[WrittenAttention], before: Trial, after: Trial) -> str:
    program = subject.program
    first = next((each for each in unfused if _obstacle(program, each)), unfused[0])
    cause = _obstacle(program, first) or _runtime_limit(program, first, before)
    steps = [step for each in unfused for step in each.steps]
    scores = next(row for row in before.estimate.rows("tensors") if row.name == first.softmax.output.name)
    places = examples([first.softmax.name, *(each.softmax.name for each in unfused)])
    return (
        f"The attention at {places} does not fuse: {cause}. So {size(scores.bytes)} of scores go through "
        f"memory, and it takes {percent(before.share_of(steps))} of the time."
    )


# Transposes and copies


def _needless(round_trips: list[list[Step]]) -> Change:
    first, *between, last = round_trips[0]
    across = ", ".join(dict.fromkeys(step.op for step in between))
    middle = (
        f"the {across} between them works in any order of axes" if across else "nothing lies between them"
    )
    others = f" There are {len(round_trips)} such pairs." * (len(round_trips) > 1)
    cause = f"Transpose {last.name} undoes {first.name}, and {middle}.{others}"
    names = tuple(step.name for steps in round_trips for step in (steps[0], steps[-1]))
    text, options = (
        f"Remove {plural(len(names), 'needless transpose')}",
        {"edits": {"cancel_transposes": True}},
    )
    return Change("transpose", text, options, lambda before, after: cause, REWRITE, names, always=True)


def _copies(subject: Subject, taken: set[Step]) -> Iterator[Change]:
    """Like nodes of repeated layers are one line of the model's code, and so one change."""
    modules = {node.name: node.module for node in subject.trial.estimate.rows("nodes")}
    groups: dict[tuple[object, ...], list[Step]] = defaultdict(list)
    for step in subject.program.steps:
        if step.op in COPYING_OPS and not step.is_static and step not in taken:
            groups[step.op, step.attrs.get("perm"), re.sub(r"\d+", "", modules.get(step.name, ""))].append(
                step
            )
    moving = [steps for steps in groups.values() if subject.work(steps[0]).kind is not Kind.VIEW]
    for steps in sorted(moving, key=lambda steps: -_bytes(steps))[:_MOST_TRIED]:
        op, names = steps[0].op, _names(steps)
        text, why = f"{_ADVICE_ON_COPIES[op]} {plural(len(steps), f'{op} node')}", partial(_copied, steps)
        options = {"edits": {"avoid_copies": list(names)}}
        yield Change(
            "transpose" if op == "Transpose" else "copy", text, options, why, REWRITE, names, names[0]
        )


def _copied(steps: list[Step], before: Trial, after: Trial) -> str:
    source, result = (list(value.tensor.shape) for value in (steps[0].input(0), steps[0].output))
    sizes = {row.name: row.bytes for row in before.estimate.rows("tensors")}
    moved = size(sum(sizes.get(step.output.name, 0) for step in steps))
    return (
        f"{steps[0].op} {examples(_names(steps))}, from {source} to {result}: {moved} are moved and "
        "nothing is computed. The figures are for a copy that is free, so a rewrite gives at most this."
    )


def _bytes(steps: list[Step]) -> int:
    return sum(step.output.tensor.bytes for step in steps)


def _names(steps: list[Step]) -> tuple[str, ...]:
    return tuple(step.name for step in steps)
