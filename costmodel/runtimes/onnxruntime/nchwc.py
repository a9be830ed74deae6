"""The blocked layout of x86-64: channels in groups of a vector's width, with reorders at its borders."""

from collections.abc import Callable, Mapping, Sequence
from math import isclose
from typing import Any, NamedTuple

from costmodel.ir.node import MICROSOFT
from costmodel.ir.program import Program, rewrite
from costmodel.ir.step import Step, Value, derived, is_constant, made_constant
from costmodel.runtimes.onnxruntime.activation_fusions import CONTRIB_GELU, QUICK_GELU
from costmodel.runtimes.onnxruntime.conv_fusions import (
    FUSED_CONV,
    is_float_image,
    is_per_channel,
    with_activation,
)
from costmodel.runtimes.onnxruntime.eliminations import add_reshape
from costmodel.runtimes.onnxruntime.functions import HARD_SWISH_GATE
from costmodel.runtimes.onnxruntime.permutations import channels_last, inverse, permutation_of

NCHWC = f"{MICROSOFT}nchwc."
BLOCKED_CONV = f"{NCHWC}Conv"
#: ReorderInput reads channels four at a time.
_CHANNEL_ALIGNMENT = 4
_FUSIBLE = ("Relu", "Sigmoid", "Tanh", "HardSigmoid")
_POOLS = ("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool")
_TO_NHWC = channels_last(4)


class _Blocked(NamedTuple):
    """A plain value's twin in the blocked layout."""

    value: Value
    #: Those of the plain value, before any of its readers changed.
    uses: int


def use_blocked_layout(program: Program, block: int) -> None:
    if block and program.has("Conv", FUSED_CONV, *_POOLS):
        _Blocker(program, block).run()


@rewrite(BLOCKED_CONV)
def pad_stored_reorder(program: Program, conv: Step) -> None:
    """A model that was saved after optimising tells its block only through its filters."""
    source = conv.input(0)
    batch, channels, *space = source.tensor.shape
    needed = conv.input(1).tensor.shape[1] * conv.attrs.get("group", 1)
    reorder = program.producer(source, f"{NCHWC}ReorderInput")
    if reorder and channels < needed and source not in program.kept:
        program.set_outputs(reorder, [derived(source, "padded", (batch, needed, *space))])
        program.redirect(source, reorder.output)


def _channels(value: Value) -> int:
    return value.tensor.shape[1]


class _Blocker:
    def __init__(self, program: Program, block: int) -> None:
        self.program, self.block = program, block
        self.twins: dict[Value | None, _Blocked] = {}
        self.reordered: dict[Value, Value] = {}

    def run(self) -> None:
        program = self.program
        for step in program.steps:
            if step.alive and step.op in _CONVERSIONS and is_float_image(step.output):
                _CONVERSIONS[step.op](self, step)
        for plain, (blocked, _) in self.twins.items():
            if plain and program.uses(plain) and (producer := program.producer(blocked)):
                name, attrs = f"{plain.name}/ReorderOutput", {"channels": _channels(plain)}
                program.add(producer, f"{NCHWC}ReorderOutput", name, [blocked], [plain], attrs)

    def _padded(self, channels: int) -> int:
        return -(-channels // self.block) * self.block

    def _padded_copy(self, plain: Value) -> Value:
        batch, channels, *space = plain.tensor.shape
        return derived(plain, "blocked", (batch, self._padded(channels), *space))

    def _twin_of_result(self, plain: Value) -> Value:
        self.twins[plain] = _Blocked(self._padded_copy(plain), self.program.uses(plain))
        return self.twins[plain].value

    def _replace(
        self,
        steps: Sequence[Step],
        kind: str,
        inputs: Sequence[Value | None],
        attrs: Mapping[str, Any],
        name: str,
    ) -> None:
        self.program.fuse(steps, kind, inputs, attrs, name, [self._twin_of_result(steps[-1].output)])

    def _twin_of_operand(self, reader: Step) -> Value:
        """The first operand in the blocked layout, reordered once for all its readers if need be."""
        program, plain = self.program, reader.input(0)
        if plain in self.twins:
            return self.twins[plain].value
        if plain not in self.reordered:
            kind, name, blocked = (
                f"{NCHWC}ReorderInput",
                f"{plain.name}/ReorderInput",
                self._padded_copy(plain),
            )
            transpose = program.private_producer(plain, "Transpose")
            if transpose and permutation_of(transpose) == inverse(_TO_NHWC):
                program.fuse([transpose], kind, transpose.inputs, {"channels_last": 1}, name, [blocked])
            else:
                program.add(reader, kind, name, [plain], [blocked])
            self.reordered[plain] = blocked
        return self.reordered[plain]

    def _keep_blocked(self, step: Step) -> None:
        """For an op that is indifferent to the layout."""
        for index, value in enumerate(step.inputs):
            self.program.set_input(step, index, self.twins[value].value)
        self.program.set_outputs(step, [self._twin_of_result(step.output)])

    def _open_conv(self, plain: Value, uses: int = 1) -> Step | None:
        """The blocked convolution behind `plain`, if it can still take an activation."""
        twin = self.twins[plain]
        conv = self.program.producer(twin.value, BLOCKED_CONV)
        return conv if conv and twin.uses == uses and "activation" not in conv.attrs else None

    def conv(self, step: Step) -> None:
        weights = step.input(1)
        if (
            not all(map(is_constant, step.inputs[1:3]))
            or step.optional(3)
            or weights.tensor.dtype != "float32"
        ):
            return
        filters, depth, *kernel = weights.tensor.shape
        groups = step.attrs.get("group", 1)
        plain_input = groups == 1 and depth < self.block
        if groups > 1 and (depth, filters) == (1, groups) and not filters % _CHANNEL_ALIGNMENT:
            groups = self._padded(groups)
        elif groups > 1 and (depth % self.block or filters // groups % self.block):
            return
        elif not plain_input:
            if depth % _CHANNEL_ALIGNMENT:
                return
            depth = self._padded(depth)
        source = step.input(0) if plain_input else self._twin_of_operand(step)
        operands = [source, *self._weights(step, (depth, *kernel), biased=step.optional(2) is not None)]
        self._replace(
            [step], BLOCKED_CONV, operands, {**step.attrs, "group": groups}, f"{step.output.name}_nchwc"
        )

    def _weights(self, step: Step, each_filter: tuple[int, ...], biased: bool) -> list[Value]:
        filters = self._padded(_channels(step.output))
        shapes = [(filters, *each_filter), (filters,)][: 1 + biased]
        return [made_constant(f"{step.name}/blocked_{len(shape)}d", "float32", shape) for shape in shapes]

    def _scale_channels(self, step: Step, plain: Value, biased: bool, suffix: str) -> None:
        """As a depthwise 1x1 convolution, which can then absorb a sum and an activation."""
        source = self.twins[plain].value
        operands = [source, *self._weights(step, (1, 1, 1), biased)]
        self._replace([step], BLOCKED_CONV, operands, {"group": _channels(source)}, step.output.name + suffix)

    def batch_norm(self, step: Step) -> None:
        if step.inputs[0] in self.twins and len(step.outputs) == 1 and all(map(is_constant, step.inputs[1:])):
            self._scale_channels(step, step.input(0), True, "_bn_nchwc")

    def pool(self, step: Step) -> None:
        plain = step.input(0)
        if len(step.outputs) > 1 or _channels(plain) % self.block:
            return
        # A global pool is not worth a reorder, yet one of a graph's input gets it.
        if not step.op.startswith("Global") or plain in self.twins or not self.program.producer(plain):
            self._replace(
                [step],
                NCHWC + step.op,
                [self._twin_of_operand(step)],
                step.attrs,
                f"{step.output.name}_nchwc",
            )

    def _all_blocked_alike(self, step: Step) -> bool:
        return all(
            value and value in self.twins and _channels(value) == _channels(step.output)
            for value in step.inputs
        )

    def _same_shapes(self, step: Step) -> bool:
        return all(value and value.tensor.shape == step.output.tensor.shape for value in step.inputs)

    def add(self, step: Step) -> None:
        if not self._all_blocked_alike(step):
            return
        if not self._same_shapes(step):
            self._add_broadcast(step)
            return
        for plain in (step.input(0), step.input(1)) if len(step.inputs) == 2 else ():
            if (conv := self._open_conv(plain)) and conv.optional(3) is None:
                operands = [*map(conv.optional, range(3)), self.twins[step.other(plain)].value]
                self._replace([conv, step], BLOCKED_CONV, operands, conv.attrs, conv.name)
                return
        self._keep_blocked(step)

    def _add_broadcast(self, step: Step) -> None:
        """The operands are viewed with the block as an axis of its own."""

        def split(blocked: Value) -> Value:
            batch, channels, *space = blocked.tensor.shape
            return derived(blocked, "split", (batch, channels // self.block, *space, self.block))

        for index, value in enumerate(step.inputs):
            blocked = self.twins[value].value
            self.program.set_input(step, index, split(blocked))
            add_reshape(self.program, step, f"{step.name}/Reshape_{index}", blocked, step.input(index))
        result = self._twin_of_result(step.output)
        self.program.set_outputs(step, [split(result)])
        add_reshape(self.program, step, f"{step.name}/Reshape", step.output, result)

    def mul(self, step: Step) -> None:
        if self._all_blocked_alike(step) and self._same_shapes(step):
            self._keep_blocked(step)
        elif plain := next((value for value in step.inputs if value in self.twins), None):
            factor = step.other(plain).tensor
            if factor.constant and is_per_channel(factor.shape, plain):
                self._scale_channels(step, plain, False, "_mul_nchwc")

    def concat(self, step: Step) -> None:
        whole_blocks = (
            value and value in self.twins and not _channels(value) % self.block for value in step.inputs
        )
        if step.attrs.get("axis") == 1 and all(whole_blocks):
            self._keep_blocked(step)

    def activation(self, step: Step) -> None:
        plain = step.input(0)
        if plain not in self.twins:
            return
        if step.op in _FUSIBLE and (conv := self._open_conv(plain)):
            self._replace(
                [conv, step], BLOCKED_CONV, conv.inputs, with_activation(conv.attrs, step.op), conv.name
            )
        elif (product := self._hard_swish_product(step)) and (conv := self._open_conv(plain, uses=2)):
            attrs = with_activation(conv.attrs, "HardSwish")
            self._replace([conv, step, product], BLOCKED_CONV, conv.inputs, attrs, conv.name)
        else:
            self._keep_blocked(step)

    def _hard_swish_product(self, gate: Step) -> Step | None:
        product = self.program.sole_reader(gate.output, "Mul")
        if gate.op != "HardSigmoid" or product is None or product.other(gate.output) is not gate.inputs[0]:
            return None
        if product.output in self.program.kept:
            return None
        given = {"alpha": 0.2, "beta": 0.5, **gate.attrs}
        return (
            product if all(isclose(given[k], v, rel_tol=1e-5) for k, v in HARD_SWISH_GATE.items()) else None
        )

    def transpose(self, step: Step) -> None:
        plain = step.input(0)
        if plain in self.twins and permutation_of(step) == _TO_NHWC:
            attrs = {"channels": _channels(plain), "channels_last": 1}
            self.program.fuse([step], f"{NCHWC}ReorderOutput", [self.twins[plain].value], attrs)

    def resize(self, step: Step) -> None:
        plain = step.input(0)
        if (
            plain not in self.twins
            or not all(map(is_constant, step.inputs[1:]))
            or not _has_blocked_kernel(step)
        ):
            return
        before, after = plain.tensor.shape, step.output.tensor.shape
        if before[:2] == after[:2] and all(
            old and not new % old for old, new in zip(before, after, strict=True)
        ):
            scales = tuple(new // old for old, new in zip(before, after, strict=True))
            attrs = {"mode": step.attrs.get("mode", "nearest"), "scales": scales}
            self._replace(
                [step], f"{NCHWC}Upsample", [self.twins[plain].value], attrs, f"{step.output.name}_nchwc"
            )


def _has_blocked_kernel(resize: Step) -> bool:
    attrs, mode = resize.attrs, resize.attrs.get("mode", "nearest")
    if resize.opset < 11:
        return mode in ("nearest", "linear")
    coordinates = attrs.get("coordinate_transformation_mode", "half_pixel")
    if mode == "linear":
        return coordinates in ("asymmetric", "align_corners", "half_pixel")
    return (mode, coordinates, attrs.get("nearest_mode")) == ("nearest", "asymmetric", "floor")


_CONVERSIONS: dict[str, Callable[[_Blocker, Step], None]] = {
    **dict.fromkeys(("Conv", FUSED_CONV), _Blocker.conv),
    **dict.fromkeys(_POOLS, _Blocker.pool),
    **dict.fromkeys(("Add", "Sum"), _Blocker.add),
    **dict.fromkeys((*_FUSIBLE, "Gelu", CONTRIB_GELU, QUICK_GELU), _Blocker.activation),
    **dict.fromkeys(("Resize", "Upsample"), _Blocker.resize),
    "BatchNormalization": _Blocker.batch_norm,
    "Concat": _Blocker.concat,
    "Mul": _Blocker.mul,
    "Transpose": _Blocker.transpose,
}
