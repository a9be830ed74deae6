"""The Chrome trace that `torch.profiler` exports."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from itertools import pairwise, product
from math import gcd
from pathlib import Path
from typing import Any, NamedTuple

from costmodel.common.errors import FileError, OptionError, suggest
from costmodel.estimator.kernel_tables import UNKNOWN_OP
from costmodel.ir.tensor import Shape
from costmodel.profiles.kernel_names import HEAVY_FAMILIES, family
from costmodel.profiles.kernel_times import Run, TimedKernel
from costmodel.profiles.profile import Profile
from costmodel.profiles.readers.events import MICROSECOND, Event, main_precision, nest, profile_of_runs

# Each category has had two names.
_OPERATORS = ("cpu_op", "operator")
_LAUNCHES = ("cuda_runtime", "cuda_driver", "runtime")
_COPIES = ("gpu_memcpy", "gpu_memset", "memcpy", "memset")
_STEP = "ProfilerStep#"
#: With `with_stack=True`, each call of a module is an event of this name.
_MODULE = "nn.Module: "
#: Ops that make, move or read tensors, as a script does before, between and after its runs.
_SET_UP = frozenset(
    f"aten::{name}"
    for name in str.split(
        """rand randn randint rand_like randn_like normal_ uniform_ zeros ones full empty zeros_like ones_like
        empty_like empty_strided arange fill_ zero_ to _to_copy copy_ clone contiguous detach detach_
        lift_fresh item _local_scalar_dense pin_memory resolve_conj resolve_neg random_"""
    )
)
#: So many ops in a row, again and again, are a model's run even where their shapes change.
_TELLING_LENGTH = 8
#: A script may have so many other ops before its loop, and after it. A model has more round its layers.
_MOST_STRAY_OPS = 3


class _Issued(NamedTuple):
    """A device kernel or a CPU op, and where on the host it came from."""

    work: Event
    #: The host's event that launched it, or `work` itself.
    launch: Event
    #: The op that the user's code called.
    call: Event | None
    label: str

    @property
    def op(self) -> str:
        return self.call.name if self.call else UNKNOWN_OP


def recognises(events: list[Event]) -> bool:
    return any(event.category in (*_OPERATORS, "kernel") for event in events)


def read(
    file: Path, document: Any, events: list[Event], warmup: int | None, span: str | None, count: int | None
) -> Profile:
    marks, issued = _marks(file, events, span), _issued(events)
    if marks:
        runs = _working_runs(file, issued, marks, span, count)
    else:
        runs = _unmarked_runs(issued, count or _evident_count(file, events, issued), file)
    if warmup is None and span is None and marks:
        warmup = 0  # The profiler's own schedule has left its warm-up steps out.
    notes = tuple(_notes(events, whole=not marks and len(runs) == 1 and count is None))
    profile = profile_of_runs(file, runs, warmup, notes, source="pytorch", runtime="pytorch")
    profile.profiled_latency_s = profile.latency_s
    profile.precision = precision_in(events)
    used = next((event.args.get("device", 0) for event in events if event.category == "kernel"), None)
    cards = document.get("deviceProperties", ()) if isinstance(document, dict) else ()
    profile.device_name = next((str(card["name"]) for card in cards if card.get("id") == used), None)
    return profile


def _notes(events: list[Event], whole: bool) -> Iterator[str]:
    if whole:
        labels = sorted({event.name for event in events if event.category == "user_annotation"})
        pick = f" Pick a part with span=, from: {', '.join(labels[:8])}." if labels else ""
        yield f"The trace marks no steps, so all of it counts as one run, its set-up too.{pick}"
    if copies := [event for event in events if event.category in _COPIES and not _is_device_work(event)]:
        total_ms = sum(event.length for event in copies) / 1000
        yield f"{len(copies)} transfers and memsets in the trace ({total_ms:.3f} ms) are not counted."
    if not any(map(_is_device_work, events)):
        if any(event.category in _LAUNCHES and "Launch" in event.name for event in events):
            yield "The trace has no device events, so a kernel's time is the host's time to issue it."
        if any(event.name.startswith("Torch-Compiled Region") for event in events):
            yield "The CPU kernels that torch.compile generates are not in the trace, nor in the table."


def precision_in(events: list[Event]) -> str | None:
    """None under autocast, where an op's operands are not what it computes in. The events are nested."""
    heavy = [event for event in events if _is_operator(event) and family(event.name) in HEAVY_FAMILIES]
    if any(inner.name == "aten::to" and inner.children for op in heavy for inner in op.children):
        return None
    return main_precision(
        (op.name, str(next(iter(op.args.get("Input type", ())), "")), op.length) for op in heavy
    )


def runs_in(events: list[Event], marks: list[Event]) -> list[Run]:
    """A run for each mark."""
    return [_run(mark, inside) for mark, inside in _by_mark(_issued(events), marks)]


def _issued(events: list[Event]) -> list[_Issued]:
    """In the order of their launches."""
    on_host = [event for event in events if event.category in (*_OPERATORS, *_LAUNCHES, "user_annotation")]
    nest(on_host)
    # Parents come first, and hand down the outermost op and the innermost label.
    within: dict[Event | None, tuple[Event | None, str]] = {None: (None, "")}
    for event in sorted(on_host, key=lambda event: (event.start, -event.length)):
        call, label = within[event.parent]
        if call is None and event.category == "user_annotation" and not event.name.startswith(_STEP):
            label = event.name
        within[event] = (call or (event if _is_operator(event) else None), label)
    pairs = _device_kernels(events) or [(op, op) for op in on_host if within[op][0] is op]
    issued = [_Issued(work, launch, *within.get(launch, (None, ""))) for work, launch in pairs]
    return sorted(issued, key=lambda each: (each.launch.start, each.work.start))


def _by_mark(issued: list[_Issued], marks: list[Event]) -> Iterator[tuple[Event, list[_Issued]]]:
    """A kernel belongs where it was launched."""
    starts = [each.launch.start for each in issued]
    for mark in marks:
        yield mark, issued[bisect_left(starts, mark.start) : bisect_left(starts, mark.end)]


def _working_runs(
    file: Path, issued: list[_Issued], marks: list[Event], span: str | None, count: int | None
) -> list[Run]:
    """A loop that ends with `step()` opens one more step, in which the model does not run."""
    filled = [(mark, inside) for mark, inside in _by_mark(issued, marks) if inside]
    working = [(mark, inside) for mark, inside in filled if _model_calls(inside)] or filled
    if not working:
        raise FileError(
            f"No kernel of {file} lies in a span labelled {span or _STEP!r}. Pick one with span=."
        )
    if count not in (None, len(working)):
        raise OptionError(f"{file} marks {len(working)} run(s), not runs={count}. Leave that out.")
    labels = list(dict.fromkeys(mark.name for mark, _ in working))
    kinds = Counter(tuple(each.op for each in _model_calls(inside)) for _, inside in working)
    if span and len(labels) > 1 and 2 * max(kinds.values()) <= len(working):
        raise OptionError(f"span={span!r} fits different parts of {file}. {suggest(span, labels)}")
    return [_run(mark, inside) for mark, inside in working]


def _model_calls(issued: list[_Issued]) -> list[_Issued]:
    """The first kernel of each call, less the set-up."""
    firsts: dict[Event, _Issued] = {}
    for each in issued:
        if each.op not in _SET_UP:
            firsts.setdefault(each.call or each.work, each)
    return list(firsts.values())


def _evident_count(file: Path, events: list[Event], issued: list[_Issued]) -> int:
    """The runs in a trace without steps. Ops that repeat may be a loop of runs, or a model's like layers."""
    calls, repeats = _loop_in(_model_calls(issued))
    modules = _outermost([event for event in events if event.name.startswith(_MODULE)])
    one_module = len({module.name for module in modules}) == 1
    if one_module and repeats % len(modules) == 0 and _holds_most(modules, calls):
        return len(modules)
    labelled: dict[str, list[Event]] = {}
    for event in events:
        if event.category == "user_annotation":
            labelled.setdefault(event.name, []).append(event)
    for label, spans in labelled.items():
        if len(spans := _innermost(spans)) > 1 and _holds_most(spans, calls):
            raise FileError(
                f"{file} marks no steps, and has {len(spans)} spans labelled {label!r}. If each is a run, "
                f"give span={label!r} (--span); if all of the trace is one run, runs=1 (--runs)."
            )
    # Set-up and then just two like halves is as likely a model of two layers.
    if repeats > 2 or (repeats == 2 and _repeats([each.op for each in issued]) > 1):
        raise FileError(
            f"{file} marks no steps, and the same ops come {repeats} times: as that many runs, or as like "
            f"layers of one. Say how many runs it holds, as runs={repeats} or runs=1 (--runs), or label each "
            "with record_function and give span=."
        )
    return 1


def _loop_in(calls: list[_Issued]) -> tuple[list[_Issued], int]:
    """The calls that repeat and how often, or else all of them and 1."""
    names = [(each.call or each.work).name for each in calls]
    sized = [(name, each.call and _input_shapes(each.call)) for name, each in zip(names, calls, strict=True)]
    for before, after in sorted(product(range(_MOST_STRAY_OPS + 1), repeat=2), key=sum):
        part = slice(before, max(len(calls) - after, 0))
        repeats = _repeats(names[part])
        if len(names[part]) < _TELLING_LENGTH * repeats:
            repeats = _repeats(sized[part])
        if repeats > 1 and (not before + after or 2 < repeats < len(names[part]) / _MOST_STRAY_OPS):
            return calls[part], repeats
    return calls, 1


def _repeats(items: Sequence[Hashable]) -> int:
    """The most equal parts that `items` can be cut into."""
    most = gcd(*Counter(items).values())
    counts = (count for count in range(most, 1, -1) if most % count == 0)
    return next((n for n in counts if items[len(items) // n :] == items[: -(len(items) // n)]), 1)


def _holds_most(spans: list[Event], calls: list[_Issued]) -> bool:
    def before(time: float) -> int:
        return bisect_left(calls, time, key=lambda each: each.launch.start)

    held = [before(span.end) - before(span.start) for span in spans]
    return 2 * sum(held) > len(calls) and 2 * sum(map(bool, held)) > len(spans)


def _unmarked_runs(issued: list[_Issued], count: int, file: Path) -> list[Run]:
    """Cut into `count` runs of as many calls each."""
    if count == 1:
        return [Run(None, _kernels(issued, min((each.work.start for each in issued), default=0)))]
    loop, repeats = _loop_in(_model_calls(issued))
    calls = loop if repeats % count == 0 else _model_calls(issued)
    if not calls or len(calls) % count:
        raise OptionError(
            f"The {len(calls)} ops of {file} do not make {count} like runs. Mark them for span=."
        )
    starts = [each.launch.start for each in issued]
    cuts = [bisect_left(starts, each.launch.start) for each in calls[:: len(calls) // count]]
    # What follows the last run's last op is the script's.
    last = calls[-1].call or calls[-1].launch
    cuts.append(max(bisect_left(starts, last.end), bisect_right(starts, calls[-1].launch.start)))
    return [Run(None, _kernels(issued[first:end], issued[first].work.start)) for first, end in pairwise(cuts)]


def _run(mark: Event, issued: list[_Issued]) -> Run:
    """A span that does not wait for the device ends before its kernels do."""
    works = [each.work for each in issued]
    busy = max(work.end for work in works) - min(work.start for work in works) if works else 0.0
    return Run(max(mark.length, busy) * MICROSECOND, _kernels(issued, mark.start))


def _marks(file: Path, events: list[Event], span: str | None) -> list[Event]:
    labelled = [event for event in events if event.category in ("user_annotation", *_OPERATORS)]
    if span is None:
        marks = [event for event in labelled if event.name.startswith(_STEP)]
    else:
        marks = [event for event in labelled if event.name == span] or [
            event for event in labelled if span in event.name and event.category == "user_annotation"
        ]
        if not marks:
            labels = [event.name for event in labelled if event.category == "user_annotation"]
            raise OptionError(f"No span of {file} is labelled {span!r}. {suggest(span, labels)}")
    return _innermost(marks)


def _innermost(spans: list[Event]) -> list[Event]:
    """Of spans inside each other, the innermost is the run."""
    ordered = sorted(spans, key=lambda span: (span.start, -span.length))
    return [
        span
        for span, after in zip(ordered, [*ordered[1:], None], strict=False)
        if after is None or after.start + after.length / 2 >= span.end
    ]


def _outermost(spans: list[Event]) -> list[Event]:
    nest(spans)
    return [span for span in spans if span.parent is None]


def _is_device_work(event: Event) -> bool:
    return event.category == "kernel" or (event.category in _COPIES and "DtoD" in event.name)


def _device_kernels(events: list[Event]) -> list[tuple[Event, Event]]:
    """Each device kernel with the host event that launched it, or with itself where that is missing."""
    launches = {event.args.get("correlation"): event for event in events if event.category in _LAUNCHES}
    launches.pop(None, None)
    return [
        (event, launches.get(event.args.get("correlation"), event))
        for event in filter(_is_device_work, events)
    ]


def _is_operator(event: Event) -> bool:
    """Autograd's and the compiler's own spans only wrap ops."""
    wraps = "::" not in event.name or event.name.startswith(("autograd", "torch::"))
    return event.category in _OPERATORS and not wraps


def _kernels(issued: list[_Issued], origin: float) -> list[TimedKernel]:
    # An op's longest kernel does its work; the others are helpers, such as a layout change.
    main = {each.call: each.work for each in sorted(issued, key=lambda each: each.work.length)}
    return [
        TimedKernel(
            name=work.name,
            op=call.name if call else UNKNOWN_OP,
            inserted=call is not None and main[call] is not work,
            device="cpu" if work is call else "gpu",
            lane="cpu" if work is call else f"stream {work.args.get('stream', work.thread[1])}",
            start_s=(work.start - origin) * MICROSECOND,
            time_s=work.length * MICROSECOND,
            input_shapes=_input_shapes(call) if call else (),
            module=label if call else "",
        )
        for work, _, call, label in sorted(issued, key=lambda each: each.work.start)
    ]


def _input_shapes(call: Event) -> tuple[Shape, ...]:
    """Tensor operands. Any other argument is listed as [], and a list of tensors as a list of shapes."""
    operands = call.args.get("Input Dims", call.args.get("Input dims", ()))
    listed = (dims if dims and isinstance(dims[0], list) else [dims] for dims in operands)
    return tuple(tuple(map(int, shape)) for shapes in listed for shape in shapes if shape)
