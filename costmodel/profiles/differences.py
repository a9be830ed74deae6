"""The reasons why two results may not be of the same model, or of the same way of running it."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from math import isclose, prod
from typing import NamedTuple

from costmodel.estimator.result import Estimate
from costmodel.ir.tensor import Shape
from costmodel.profiles.kernel_matching import Entry, Group
from costmodel.profiles.kernel_names import HEAVY_FAMILIES, family
from costmodel.profiles.profile import Profile

#: Whose settings are known in full: another tool's file tells no what-if.
_OWN_SOURCE = "measure"
#: Where a row is a call of an op, so that calls can be counted.
_LISTS_CALLS = (_OWN_SOURCE, "onnxruntime", "pytorch", "mace")
#: Below this matched share of either side's time, the two are unlikely to be of one model.
_FEW_MATCHES = 0.5
#: Exporters differ this much in the small constants that they store.
_SAME_WEIGHTS = 0.01
#: A runtime may merge sibling convolutions, and attention's products vanish into one kernel.
_MOST_CALLS_MERGED = {"conv": 1.3, "matmul": 2.5}
#: Rows of `nodes` that are no work, and which an exporter may spell either way.
_SOURCE_OPS = ("Input", "Weight", "Constant", "Identity")
_SAME_TYPE = {"uint8": "int8", "tf32": "float32"}
_MOST_SHOWN = 4
#: How a difference begins if other work was measured than estimated, or on another kind of device.
OF_OTHER_WORK = tuple(
    f"The {what} differ" for what in ("shapes", "parameters", "precision", "dtype", "weight_dtype")
)
OF_OTHER_DEVICE = "The device differs"


class ModelFacts(NamedTuple):
    """What tells one model from another. None or empty where it is not known."""

    parameters: int | None
    #: None too under a what-if that changes it.
    weight_bytes: int | None
    operators: dict[str, int]
    precision: str | None
    shapes: Mapping[str, Shape]


def model_facts(result: Estimate | Profile) -> ModelFacts:
    if isinstance(result, Profile):
        stored = result.weight_bytes if _as_stored(result) else None
        return ModelFacts(result.parameters, stored, result.operators, result.precision, result.shapes)
    macs: Counter[str] = Counter()
    for kernel in result.rows("kernels"):
        macs[_SAME_TYPE.get(kernel.dtype, kernel.dtype)] += kernel.macs
    return ModelFacts(
        result.parameters,
        result.weight_bytes if _as_stored(result) else None,
        dict(Counter(node.op for node in result.rows("nodes") if node.op not in _SOURCE_OPS)),
        max(+macs, key=macs.__getitem__, default=None),
        {tensor.name: tensor.shape for tensor in result.rows("tensors")},
    )


def differences(
    subject: Estimate | Profile, reference: Estimate | Profile, groups: Sequence[Group]
) -> list[str]:
    """Between two estimates or two profiles, another device, runtime or what-if is what was asked about."""
    ours, theirs = model_facts(subject), model_facts(reference)
    predicts = isinstance(subject, Estimate) and isinstance(reference, Profile)
    found = [
        _tensor_shapes(ours.shapes, theirs.shapes, predicts) or _kernel_shapes(groups),
        _parameters(ours, theirs),
        _operators(ours.operators, theirs.operators),
    ]
    if isinstance(reference, Profile):
        if not (ours.operators and theirs.operators):
            found += [_heavy_calls(groups, subject, reference), _unmatched(groups)]
        if isinstance(subject, Estimate):
            found += _settings(subject, reference, ours.precision)
    elif isinstance(subject, Estimate):
        found[0] = found[0] or _input_shapes(subject, reference)
    if _as_stored(subject) and _as_stored(reference):
        found.append(
            _stored_precision(ours, theirs, same_runtime=predicts or subject.runtime == reference.runtime)
        )
    return list(filter(None, found))


def _as_stored(result: Estimate | Profile) -> bool:
    return result.dtype in (None, "tf32") and not getattr(result, "weight_dtype", None)


# The model.


def _parameters(ours: ModelFacts, theirs: ModelFacts) -> str | None:
    if ours.parameters is None or theirs.parameters is None or _alike(ours.parameters, theirs.parameters):
        return None
    return f"The parameters differ: {ours.parameters:,} against {theirs.parameters:,}."


def _alike(ours: int, theirs: int) -> bool:
    return isclose(ours, theirs, rel_tol=_SAME_WEIGHTS)


def _stored_precision(ours: ModelFacts, theirs: ModelFacts, same_runtime: bool) -> str | None:
    if same_runtime and ours.precision and theirs.precision and ours.precision != theirs.precision:
        return f"The precision differs: {ours.precision} against {theirs.precision}."
    if ours.weight_bytes and ours.parameters and theirs.weight_bytes and theirs.parameters:
        bits = 8 * ours.weight_bytes / ours.parameters, 8 * theirs.weight_bytes / theirs.parameters
        if not isclose(*bits, rel_tol=0.1):
            return f"The precision differs: weights take {bits[0]:.3g} bits each against {bits[1]:.3g}."
    return None


def _operators(ours: Mapping[str, int], theirs: Mapping[str, int]) -> str | None:
    if not ours or not theirs or ours == theirs:
        return None
    counts = {op: (ours.get(op, 0), theirs.get(op, 0)) for op in {**ours, **theirs}}
    unlike = [op for op, (first, second) in counts.items() if first != second]
    unlike.sort(key=lambda op: family(op) not in HEAVY_FAMILIES)
    shown = ", ".join(f"{counts[op][0]} {op} against {counts[op][1]}" for op in unlike[:_MOST_SHOWN])
    return f"The operators differ: {shown}{', and more' * (len(unlike) > _MOST_SHOWN)}."


def _sides(groups: Sequence[Group]) -> tuple[list[Entry], list[Entry]]:
    return [entry for group in groups for entry in group.predicted], [
        entry for group in groups for entry in group.measured
    ]


def _heavy_calls(groups: Sequence[Group], *results: Estimate | Profile) -> str | None:
    """Kernels that are matched only by their op match whatever the model is, so they are counted."""
    if any(isinstance(result, Profile) and result.source not in _LISTS_CALLS for result in results):
        return None
    sides = _sides(groups)
    for op, most_merged in _MOST_CALLS_MERGED.items():
        ours, theirs = (
            sum(each.calls for each in side if each.family == op and not each.inserted) for side in sides
        )
        if all(sides) and max(ours, theirs) > most_merged * min(ours, theirs):
            return f"The operators differ: {ours} calls of {op} against {theirs}."
    return None


def _unmatched(groups: Sequence[Group]) -> str | None:
    sides = _sides(groups)
    matched = _sides([group for group in groups if group.level])
    if all(sides) and any(
        _time_s(part) < _FEW_MATCHES * _time_s(whole) for part, whole in zip(matched, sides, strict=True)
    ):
        return (
            "Less than half of one side's time was matched. Are both of one model, with the same node names?"
        )
    return None


def _time_s(entries: Iterable[Entry]) -> float:
    return sum(entry.time_s for entry in entries)


# Its sizes.


def _input_shapes(*estimates: Estimate) -> str | None:
    """For two graphs that name their inputs differently."""
    ours, theirs = (
        sorted(shape for node in each.rows("nodes") if node.op == "Input" for shape in node.output_shapes)
        for each in estimates
    )
    if ours == theirs:
        return None
    return f"The shapes differ: the inputs are {ours[:_MOST_SHOWN]} against {theirs[:_MOST_SHOWN]}."


def _tensor_shapes(ours: Mapping[str, Shape], theirs: Mapping[str, Shape], predicts: bool) -> str | None:
    unlike = [name for name, shape in ours.items() if theirs.get(name, shape) != shape]
    if not unlike:
        return None
    first, others = unlike[0], f", and {len(unlike) - 1} more differ" * (len(unlike) > 1)
    remedy = " Estimate with shapes=profile.shapes." * predicts
    return f"The shapes differ: {first!r} is {ours[first]} against {theirs[first]}{others}.{remedy}"


def _kernel_shapes(groups: Sequence[Group]) -> str | None:
    """Blocked layouts pad a few kernels differently, so it takes most of the time to tell."""
    pairs = [
        (group.predicted[0], group.measured[0])
        for group in groups
        if len(group.predicted) == len(group.measured) == 1
        and group.predicted[0].output_shapes
        and group.measured[0].output_shapes
    ]
    unlike = [(a, b) for a, b in pairs if prod(a.output_shapes[0]) != prod(b.output_shapes[0])]
    if 2 * _time_s(b for _, b in unlike) <= _time_s(b for _, b in pairs):
        return _heavy_operands(groups)
    ours, theirs = unlike[0]
    return (
        f"The shapes differ: {theirs.name!r} gives {ours.output_shapes[0]} against {theirs.output_shapes[0]}."
    )


def _heavy_operands(groups: Sequence[Group]) -> str | None:
    """For a profile without output shapes: whether its convolutions and products read what ours do."""
    ours, theirs = (
        [each for each in side if each.family in HEAVY_FAMILIES and each.input_shapes and not each.inserted]
        for side in _sides(groups)
    )
    known = {_size(each, shape) for each in ours for shape in each.input_shapes}
    unknown = [
        each
        for each in theirs
        if not each.output_shapes and any(_size(each, shape) not in known for shape in _operands(each))
    ]
    if not ours or 2 * _time_s(unknown) <= _time_s(theirs):
        return None
    first = unknown[0]
    like = next((each for each in ours if each.family == first.family), ours[0])
    return f"The shapes differ: a {first.family} reads {_operands(like)} against {_operands(first)}."


def _operands(entry: Entry) -> tuple[Shape, ...]:
    """Without a bias, which some ops take first."""
    return tuple(shape for shape in entry.input_shapes if len(shape) > 1)[:2]


def _size(entry: Entry, shape: Shape) -> Hashable:
    """The same for any layout of an image, and for a product's operand with its leading axes flattened."""
    return tuple(sorted(size for size in shape if size > 1)) if entry.family == "conv" else prod(shape)


# How it was run.


def _settings(estimate: Estimate, profile: Profile, precision: str | None) -> Iterator[str]:
    # A PyTorch trace does not say whether the module was compiled.
    hides_compiler = profile.source == "pytorch" and estimate.runtime == "pytorch-compile"
    if profile.runtime not in (None, estimate.runtime) and not hides_compiler:
        yield f"The runtime differs: {estimate.runtime} was estimated, {profile.runtime} was measured."
    if profile.threads and estimate.threads and profile.threads != estimate.threads:
        yield (
            f"The threads differ: {estimate.threads} estimated, {profile.threads} measured. "
            f"Estimate with threads={profile.threads}."
        )
    yield from _what_ifs(estimate, profile, precision)
    estimated = {spec["kind"] == "cpu" for spec in estimate.specs.values()}
    measured = {device == "cpu" for device in profile.kernels["device"] if device}
    if len(measured) == 1 and measured.isdisjoint(estimated):
        where = "a CPU" if True in measured else "an accelerator"
        yield f"{OF_OTHER_DEVICE}: {estimate.device_name} was estimated, but the profile ran on {where}."


def _what_ifs(estimate: Estimate, profile: Profile, precision: str | None) -> Iterator[str]:
    own = profile.source == _OWN_SOURCE
    if estimate.dtype and profile.dtype:
        same = estimate.dtype == profile.dtype
    elif estimate.dtype in (None, "tf32") and not profile.dtype:
        same = True  # Both are as stored, which is compared apart.
    else:
        ours = estimate.dtype or precision or "float32"
        theirs = profile.dtype or profile.precision or ("float32" if own else ours)
        same = len({_SAME_TYPE.get(name, name).removeprefix("amp-") for name in (ours, theirs)}) == 1
    if not same:
        estimated, measured = estimate.dtype or precision, profile.dtype or profile.precision
        yield f"The dtype differs: estimated {estimated or 'as stored'}, measured {measured or 'as stored'}."
    if own and estimate.weight_dtype:
        yield f"The weight_dtype differs: estimated {estimate.weight_dtype}, measured as stored."
    ours, theirs = estimate.layout or "channels_first", profile.layout or "channels_first"
    if own and ours != theirs:
        yield f"The layout differs: estimated {ours}, measured {theirs}."
