"""The shapes of replayed requests: which may share a batch, and what a batch of them makes the model run.

Triton never pads. Requests whose variable dimensions differ go into separate batches, unless the input
allows ragged batches: then it joins their elements end to end. Clients may pad, so that more of their
requests share a shape.
"""

import math
import re
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from costmodel.common.errors import OptionError
from costmodel.serving.checks import MAX_WHOLE_NUMBER, whole_number
from costmodel.serving.triton.batch_times import BatchTimes, Shapes
from costmodel.serving.triton.config import ModelConfig, TensorConfig, enum_name
from costmodel.serving.workloads import Traffic

Dims = tuple[int, ...]
# 1x16, [1, 16], (16,) and the 16.0 of a column with gaps.
_SIZES = re.compile(r"[\[(]?\s*(\d{1,18}(?:\.0)?(?:[\sx×*,]+\d{1,18}(?:\.0)?)*)[\s,]*[\])]?", re.IGNORECASE)  # noqa: RUF001
#: Each shape takes an estimate. After so many, shapes within a step of each other share one.
_EXACT_SHAPES, _STEP = 64, 1.05
_MOST_BUCKETS = 65_536


class RequestShapes:
    """`traffic` is the given one, with equal `shape` numbers for requests that may share a batch."""

    def __init__(
        self, config: ModelConfig, times: BatchTimes, traffic: Traffic, buckets: tuple[int, ...] = ()
    ) -> None:
        self.traffic, self._given, self._buckets = traffic, traffic, buckets
        self.notes: list[str] = []
        self._config, self._joined = config, times.joined_inputs()
        self._inputs = {tensor.name: tensor for tensor in config.inputs}
        self._is_estimated = bool(times.input_shapes())
        self._label_of = traffic.shape
        #: As sent, and before the client padded them.
        self._dims_of_label: dict[int, dict[str, Dims]] = {}
        self._unpadded_of_label: dict[int, dict[str, Dims]] = {}
        self._stand_ins: dict[Shapes, Shapes] = {}
        self._by_bucket: dict[Shapes, Shapes] = {}
        self._ragged = [tensor for tensor in config.inputs if tensor.ragged]
        if traffic.shape_labels:
            self._read_labels()
        #: Whether `of_batch` can be anything but empty.
        self.matter = self._is_estimated and bool(self._joined or any(self._dims_of_label.values()))
        #: Whether a batch can run on more elements than its requests have.
        self.pads = any(self._dims_of_label.values()) and bool(buckets or self._ragged)
        if buckets and self._is_estimated and not self.pads and any(-1 in t.dims for t in config.inputs):
            self._note("pad_to changes nothing, as the workload gives its requests no lengths.")

    def catch_up(self) -> None:
        """Take in the requests that were sent since, for traffic that is made as the run goes."""
        for request in range(len(self.traffic.shape), len(self._label_of)):
            label = self._label_of[request]
            self.traffic.shape.append(self._groups[label])
            self.traffic.size.append(max(self._given.size[request], self._leading[label]))

    def labels_of_variable_sizes(self) -> tuple[str, ...]:
        """Each label as the sizes that vary in its first such input, which fit a model further on too."""
        labels = list(self._given.shape_labels)
        for place, dims in self._dims_of_label.items():
            if name := next(iter(dims), None):
                sizes = zip(self._inputs[name].dims, dims[name], strict=True)
                labels[place] = "x".join(str(size) for free, size in sizes if free == -1)
        return tuple(labels)

    def elements(self, requests: Sequence[int], padded: bool) -> int:
        """Of a batch's variable inputs: those that the model runs on, or those that the requests had."""
        known = self._dims_of_label if padded else self._unpadded_of_label
        total = 0
        for name, tensor in self._inputs.items():
            each = [
                (self.traffic.size[r], d)
                for r in requests
                if (d := known.get(self._label_of[r], {}).get(name))
            ]
            if padded and tensor.ragged and name not in self._joined:
                longest = tuple(map(max, zip(*(dims for _, dims in each), strict=True)))
                each = [(samples, longest) for samples, _ in each]
            total += sum(samples * math.prod(dims) for samples, dims in each)
        return total

    def of_batch(self, requests: Sequence[int], padded: bool = True) -> Shapes:
        """The variable inputs of one execution, without the batch; joined and batch inputs whole."""
        if not padded:
            return self._without_padding(requests)
        dims = dict(self._dims_of_label.get(self._label_of[requests[0]], {}))
        for tensor in self._ragged:
            if tensor.name in self._joined:
                dims[tensor.name] = (sum(self._elements(tensor, request) for request in requests),)
            elif each := [d for request in requests if (d := self._dims(tensor, request))]:
                dims[tensor.name] = tuple(map(max, zip(*each, strict=True)))
                self._note(f"The graph takes {tensor.name!r} as a batch, so ragged requests count as padded.")
        stand_in = self._stand_in(tuple(sorted(dims.items())))
        return (*stand_in, *self._batch_inputs(requests)) if self._joined else stand_in

    def _without_padding(self, requests: Sequence[int]) -> Shapes:
        """A batch runs at its requests' mean sizes, and a joined input at their sum."""
        dims = dict(self.of_batch(requests))
        for name in dims:
            each = [
                (self.traffic.size[r], self._unpadded_of_label.get(self._label_of[r], {}).get(name))
                for r in requests
            ]
            samples, shapes = [n for n, own in each if own], [own for _, own in each if own]
            if shapes and name in self._joined:
                dims[name] = (sum(n * math.prod(own) for n, own in zip(samples, shapes, strict=True)),)
            elif shapes:
                dims[name] = tuple(round(size) for size in np.average(shapes, 0, samples).tolist())
        return tuple(dims.items())

    def _padded(self, name: str, dims: Dims) -> Dims:
        sizes = list(dims)
        for axis in (a for a, size in enumerate(self._inputs[name].dims) if size == -1 and self._buckets):
            if dims[axis] > self._buckets[-1]:
                longest = self._buckets[-1]
                raise OptionError(f"A request has length {dims[axis]}, and pad_to ends at {longest}.")
            sizes[axis] = self._buckets[bisect_left(self._buckets, dims[axis])]
        return tuple(sizes)

    def _read_labels(self) -> None:
        traffic, numbers = self.traffic, dict[object, int]()
        count = len(traffic.shape_labels)
        groups, leading = np.full(count + 1, -1), np.zeros(count + 1, int)  # the last is for blank cells
        for place, label in enumerate(traffic.shape_labels):
            dims, leading[place] = self._read(label)
            variable = [name for name in dims if -1 in self._inputs[name].dims]
            self._unpadded_of_label[place] = {name: dims[name] for name in variable}
            self._dims_of_label[place] = {name: self._padded(name, dims[name]) for name in variable}
            dims |= self._dims_of_label[place]
            compared = [(name, None if self._inputs[name].ragged else d) for name, d in sorted(dims.items())]
            groups[place] = numbers.setdefault(tuple(compared) if dims else label, len(numbers))
        self._groups, self._leading = groups.tolist(), leading.tolist()
        labels, sizes = np.asarray(traffic.shape), np.asarray(traffic.size)
        leads = leading[labels]
        # A leading 1 is taken for the shape of one sample.
        if traffic.has_sizes and (clash := (leads > 1) & (leads != sizes)).any():
            request = int(clash.argmax())
            raise OptionError(
                f"A request has batch_size {sizes[request]} but shape "
                f"{traffic.shape_labels[labels[request]]!r}. Make them agree."
            )
        self.traffic = replace(
            traffic,
            size=array("q", np.maximum(sizes, leads).astype("q").tobytes()),
            shape=array("q", groups[labels].astype("q").tobytes()),
        )
        if len(numbers) > 1 and not self._config.compares_shapes and not self._ragged:
            self._note("The config has no input of variable size, so requests of any shape share a batch.")
        if not self._is_estimated:
            self._note("The given batch times depend on the batch size alone, whatever the requests' shapes.")

    def _read(self, label: str) -> tuple[dict[str, Dims], int]:
        """Each input's dims as the model sees them, and the samples that the label states, or 0."""
        names = "|".join(map(re.escape, sorted(self._inputs, key=len, reverse=True)))
        whole, *parts = re.split(rf"(?:^|(?<=[\s,;]))({names})\s*[:=]", label) if names else [label]
        texts = dict(zip(parts[::2], parts[1::2], strict=True)) if not whole.strip() else {"": label}
        sizes = {name: _sizes(text) for name, text in texts.items()}
        if not sizes or not all(sizes.values()):
            if self._is_estimated and re.search(r"[:=]\W*\d", label):
                raise self._refusal(label)
            if self._is_estimated:
                self._note("Shape labels that are not sizes, such as 1x128, only keep requests apart.")
            return {}, 0
        variable = [tensor for tensor in self._inputs.values() if -1 in tensor.sent_dims]
        if "" in sizes:
            sizes = {tensor.name: sizes[""] for tensor in variable or self._inputs.values()}
        fitted = {name: fit for name, given in sizes.items() if (fit := self._fit(self._inputs[name], given))}
        samples = {count for _, count in fitted.values() if count}
        if not fitted or len(samples) > 1 or ("" not in texts and len(fitted) < len(sizes)):
            if self._is_estimated:
                raise self._refusal(label)
            return {}, 0
        told = {
            n: d for n, (d, _) in fitted.items() if -1 in self._inputs[n].dims or self._inputs[n].optional
        }
        return told or {name: d for name, (d, _) in fitted.items()}, max(samples, default=0)

    def _fit(self, tensor: TensorConfig, given: Dims) -> tuple[Dims, int] | None:
        """`given` may be the whole shape, the shape without the batch, or just the variable sizes."""
        sent, samples = tensor.sent_dims, 0
        if self._config.max_batch_size and len(given) == len(sent) + 1:
            samples, given = given[0], given[1:]
        if len(given) == len(sent) and all(
            want in (-1, size) for want, size in zip(sent, given, strict=True)
        ):
            given = tuple(size for want, size in zip(sent, given, strict=True) if want == -1)
        elif samples or len(given) != sent.count(-1):
            return None
        if len(given) != tensor.dims.count(-1) or samples > MAX_WHOLE_NUMBER:
            return None
        free = iter(given)
        return tuple(next(free) if size == -1 else size for size in tensor.dims), samples

    def _refusal(self, label: str) -> OptionError:
        forms = ", ".join(f"{t.name!r} has dims {list(t.sent_dims)}" for t in self._config.inputs[:4])
        return OptionError(
            f"Triton would refuse a request of shape {label[:80]!r}: in {self._config.source}, {forms}. "
            "Give sizes such as 1x128, or NAME:1x128 for each input, and -1 in dims where they vary."
        )

    def _dims(self, tensor: TensorConfig, request: int) -> Dims | None:
        fixed = None if -1 in tensor.dims else tensor.dims
        return self._dims_of_label.get(self._label_of[request], {}).get(tensor.name, fixed)

    def _elements(self, tensor: TensorConfig, request: int) -> int:
        if (dims := self._dims(tensor, request)) is None:
            raise OptionError(
                f"The model takes the ragged input {tensor.name!r} joined end to end, so its time depends on "
                "each request's length. Replay a table that gives every request a shape."
            )
        return math.prod(dims) * self.traffic.size[request]

    def _batch_inputs(self, requests: Sequence[int]) -> Shapes:
        """The tensors in which Triton tells the model where each request ends."""
        made = []
        for entry in self._config.message.batch_input:
            source = next((self._inputs[n] for n in entry.source_input if n in self._inputs), None)
            if source is None:
                raise OptionError(f"{self._config.source}: a batch_input's source_input is no listed input.")
            samples, rank = sum(self.traffic.size[request] for request in requests), len(source.dims)
            shape: Dims = {
                "BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO": (len(requests) + 1,),
                "BATCH_MAX_ELEMENT_COUNT_AS_SHAPE": (max(self._elements(source, r) for r in requests),),
                "BATCH_ITEM_SHAPE": (samples, rank),
                "BATCH_ITEM_SHAPE_FLATTEN": (samples * rank,),
            }.get(enum_name(entry, "kind"), (len(requests),))
            made += [(name, shape) for name in entry.target_name]
        return tuple(made)

    def _stand_in(self, shapes: Shapes) -> Shapes:
        if shapes not in self._stand_ins:
            bucket = tuple((name, tuple(round(math.log(size, _STEP)) for size in d)) for name, d in shapes)
            near = self._by_bucket.setdefault(bucket, shapes)
            self._stand_ins[shapes] = shapes if len(self._stand_ins) < _EXACT_SHAPES else near
            if self._stand_ins[shapes] != shapes:
                self._note(f"Of so many shapes, those within {_STEP - 1:.0%} on each axis share an estimate.")
        return self._stand_ins[shapes]

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)


def checked_buckets(pad_to: int | Iterable[int] | None) -> tuple[int, ...]:
    if pad_to is None:
        return ()
    given = islice(pad_to, _MOST_BUCKETS + 1) if isinstance(pad_to, Iterable) else [pad_to]
    lengths = [whole_number("Each length of pad_to", length) for length in given]
    if not 0 < len(lengths) <= _MOST_BUCKETS:
        raise OptionError(f"pad_to lists from 1 to {_MOST_BUCKETS:,} lengths.")
    return tuple(sorted(set(lengths)))


def with_inputs_of(config: ModelConfig, times: BatchTimes) -> ModelConfig:
    """Where a config lists no inputs, Triton takes them from the model, with -1 for each free size."""
    if config.inputs:
        return config
    dims = {name: shape[bool(config.max_batch_size) :] for name, shape in times.input_shapes().items()}
    inputs = tuple(TensorConfig(name, "", sizes, sizes) for name, sizes in dims.items())
    return replace(config, inputs=inputs, has_variable_inputs=any(-1 in sizes for sizes in dims.values()))


def _sizes(text: str) -> Dims:
    """Empty for text that is no shape."""
    found = _SIZES.fullmatch(text.strip(" ,;"))
    sizes = tuple(int(size) for size in re.findall(r"(\d+)(?:\.0)?", found[1])) if found else ()
    return sizes if all(sizes) else ()
