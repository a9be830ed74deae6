"""What a real run tells of each tensor: its shape, and the minimum and maximum of its values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from costmodel.common.extras import require
from costmodel.frontends.onnx_reader import opsets_of
from costmodel.ir.program import Program
from costmodel.ir.step import Value
from costmodel.ir.tensor import FLOATS, Shape
from costmodel.measuring.onnx_editing import subgraphs
from costmodel.measuring.runnable_model import Prepared
from costmodel.measuring.session import Recording
from costmodel.profiles.kernel_names import SUBGRAPH_OPS
from costmodel.profiles.profile import RANGE_COLUMNS
from costmodel.profiles.readers.events import Event
from costmodel.profiles.readers.onnxruntime import is_node, node_name, operand_shapes

if TYPE_CHECKING:
    import pandas as pd

#: From this opset on, a reduction takes its axes as an operand.
_AXES_OPERAND_OPSET = 18
#: (tensor, node)
Probe = tuple[str, str]


def real_shapes(prepared: Prepared, threads: int, provider: str) -> dict[str, Shape]:
    """By the names that `estimate(shapes=...)` takes. A tensor whose shape changes in a loop is left out."""
    unoptimised = require("onnxruntime", "measure").GraphOptimizationLevel.ORT_DISABLE_ALL
    recording = Recording(prepared.runnable, threads, provider, graph_optimization_level=unoptimised)
    results = recording.session.run()
    program = prepared.analysis.program()
    ends = dict(zip([output.name for output in prepared.weightless.graph.output], results, strict=True))
    seen: dict[str, set[Shape]] = {}
    for name, array in (prepared.runnable.feeds | ends).items():
        if name in program.values and hasattr(array, "shape"):
            seen[program.values[name].name] = {array.shape}
    steps = {(step.name, step.node.op): step for step in program.steps}
    for event in filter(is_node, recording.events()):
        if step := steps.get((node_name(event), event.args.get("op_name", ""))):
            # A step that has a body lists what the body reads among its operands.
            operands = () if step.op in SUBGRAPH_OPS else [value for value in step.inputs if value]
            named = [value for value in step.outputs if value.name in program.values]
            for name, shape in (
                *_paired(program, operands, event, "input"),
                *_paired(program, named, event, "output"),
            ):
                seen.setdefault(name, set()).add(shape)
    return {
        name: next(iter(seen[value.name]))
        for name, value in program.values.items()
        if len(seen.get(value.name, ())) == 1
    }


def _paired(
    program: Program, values: Sequence[Value], event: Event, side: str
) -> Iterator[tuple[str, Shape]]:
    """The profiler leaves sequences and packed weights out, and then nothing tells which shape is whose."""
    shapes = operand_shapes(event, side)
    if len(shapes) == len(values):
        for value, shape in zip(values, shapes, strict=True):
            # A body's input goes by the name of its first value, but has no producer.
            if program.producer(value) and value.tensor.items is None:
                yield value.name, shape


def value_ranges(prepared: Prepared, threads: int, provider: str) -> pd.DataFrame:
    """`node`, `minimum` and `maximum`, indexed by tensor."""
    import pandas as pd

    runnable = prepared.runnable
    model = onnx.load(runnable.path, load_external_data=False)
    prober = _Prober(prepared.analysis.program(), opsets_of(model.opset_import).get("", 0))
    probes, vector = prober.probe(model.graph)
    rows = []
    if probes:
        prober.hand_up(model.graph, vector, len(probes))
        path = runnable.path.with_stem("probed")
        path.write_bytes(model.SerializeToString())
        pairs = runnable.open(threads, provider, path=path).run([model.graph.output[-1].name])[0]
        for (tensor, node), (low, negated) in zip(probes, pairs.reshape(-1, 2).tolist(), strict=True):
            if not low > -negated:
                rows.append((tensor, node, low, -negated))
    return pd.DataFrame(rows, columns=list(RANGE_COLUMNS)).set_index("tensor")


class _Prober:
    def __init__(self, program: Program, opset: int) -> None:
        self._steps = {step.name: step for step in program.steps}
        self._opset, self._numbers = opset, count()

    def probe(self, graph: GraphProto) -> tuple[list[Probe], list[str]]:
        """Add the reductions to `graph`. Returns what they stand for, and the pieces of its vector."""
        probes: list[Probe] = []
        pieces = []
        for node in list(graph.node):
            for probe, name in self._float_outputs(node):
                probes.append(probe)
                pieces += self._reduced(graph, name)
            if node.op_type in ("If", "Loop") and (inner := self._probe_bodies(node)):
                probes += inner
                stacked = node.output[-1]
                pieces.append(self._first_axis_minimum(graph, stacked) if node.op_type == "Loop" else stacked)
        return probes, pieces

    def hand_up(self, graph: GraphProto, pieces: list[str], probes: int) -> None:
        vector = self._add(graph, "Concat", *pieces, axis=0)
        graph.output.append(helper.make_tensor_value_info(vector, TensorProto.FLOAT, [2 * probes]))

    def _float_outputs(self, node: NodeProto) -> list[tuple[Probe, str]]:
        step = self._steps.get(node.name)
        if step is None or step.node.op != node.op_type:
            return []
        # A decided If has no values of its own.
        names = [value.name for value in step.outputs] or list(node.output)
        return [
            ((shown, node.name), name)
            for name, shown, made in zip(node.output, names, step.node.outputs, strict=False)
            if name and made.dtype in FLOATS and made.items is None
        ]

    def _probe_bodies(self, node: NodeProto) -> list[Probe]:
        """Each body gains an output, with room for the other branch's tensors."""
        bodies = list(subgraphs(node))
        found = [self.probe(body) for body in bodies]
        probes = [probe for own, _ in found for probe in own]
        for body in bodies if probes else ():
            pieces = []
            for other, (own, own_pieces) in zip(bodies, found, strict=True):
                never_made = np.full(2 * len(own), np.inf, np.float32)
                pieces += own_pieces if other is body else [self._constant(body, never_made)]
            self.hand_up(body, pieces, len(probes))
        if probes:
            node.output.append(self._new_name())
        return probes

    def _reduced(self, graph: GraphProto, name: str) -> list[str]:
        single = self._add(graph, "Cast", name, to=TensorProto.FLOAT)
        flat = self._add(graph, "Reshape", single, self._constant(graph, np.array([-1], np.int64)))
        return [
            self._add(graph, "ReduceMin", flat),
            self._add(graph, "Neg", self._add(graph, "ReduceMax", flat)),
        ]

    def _first_axis_minimum(self, graph: GraphProto, name: str) -> str:
        if self._opset < _AXES_OPERAND_OPSET:
            return self._add(graph, "ReduceMin", name, axes=[0], keepdims=0)
        return self._add(graph, "ReduceMin", name, self._constant(graph, np.array([0], np.int64)), keepdims=0)

    def _constant(self, graph: GraphProto, value: Any) -> str:
        return self._add(graph, "Constant", value=numpy_helper.from_array(value))

    def _add(self, graph: GraphProto, op: str, *inputs: str, **attrs: Any) -> str:
        name = self._new_name()
        graph.node.append(helper.make_node(op, inputs, [name], name, **attrs))
        return name

    def _new_name(self) -> str:
        return f"costmodel.range.{next(self._numbers)}"
