"""An Estimate's cost graph in Graphviz's DOT language, and as TensorFlow's CostGraphDef.

The latter is in protobuf's text format, and its times are whole microseconds.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from textwrap import wrap

from google.protobuf.text_encoding import CEscape

from costmodel.common.errors import LimitError
from costmodel.common.units import printable, seconds
from costmodel.estimator.result import Estimate
from costmodel.estimator.result_rows import NodeRow, TensorRow
from costmodel.ir.tensor import Shape
from costmodel.reports.drawing import CRITICAL, INACCURATE, MUTED, heat
from costmodel.reports.text.estimate import heading_lines

_HEADING_WIDTH = 100
#: Graphviz reads backslash codes and HTML entities inside a quoted label.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;", "<": "&lt;", ">": "&gt;"})
#: Other types are left unset: older copies of the schema refuse their names.
_DATA_TYPES = {
    "float32": "DT_FLOAT",
    "float64": "DT_DOUBLE",
    "float16": "DT_HALF",
    "float8e4m3fn": "DT_FLOAT8_E4M3FN",
    "float8e5m2": "DT_FLOAT8_E5M2",
    **{name: f"DT_{name.upper()}" for name in ("bfloat16", "bool", "string", "complex64", "complex128")},
    **{f"{sign}int{bits}": f"DT_{sign.upper()}INT{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}


def dot(estimate: Estimate) -> str:
    nodes = estimate.rows("nodes")
    ids = {node.name: f"n{index}" for index, node in enumerate(nodes)}
    longest_s = max((node.time_s for node in nodes), default=0.0) or 1.0
    critical, steps = set(estimate.critical_path), set(pairwise(estimate.critical_path))
    heading = [part for line in heading_lines(estimate) for part in wrap(line, _HEADING_WIDTH)]
    lines = [
        f"graph [label={_label(*heading)}, labelloc=t, fontname=Helvetica]",
        f'node [shape=box, style="rounded,filled", color="{MUTED}", fontname=Helvetica, fontsize=11]',
        f'edge [color="{MUTED}"]',
    ]
    for node in nodes:
        cost = f"{node.op}, {seconds(node.time_s)}" + ", inaccurate" * node.inaccurate
        attributes = f'label={_label(node.name, cost)}, fillcolor="{heat(node.time_s / longest_s)}"'
        if node.inaccurate:
            attributes += f', color="{INACCURATE}", penwidth=2, style="rounded,filled,dashed"'
        elif node.name in critical:
            attributes += f', color="{CRITICAL}", penwidth=2'
        lines.append(f"{ids[node.name]} [{attributes}]")
    for source, target in estimate.edges:
        bold = f' [color="{CRITICAL}", penwidth=2]' * ((source, target) in steps)
        lines.append(f"{ids[source]} -> {ids[target]}{bold}")
    return "digraph cost {\n" + "".join(f"  {line};\n" for line in lines) + "}\n"


def _label(*lines: str) -> str:
    return '"' + "\\n".join(printable(line).translate(_ESCAPES) for line in lines) + '"'


def cost_graph_def(estimate: Estimate) -> str:
    graph = _Graph(estimate)
    lines = ["# proto-file: tensorflow/core/framework/cost_graph.proto", "# proto-message: CostGraphDef"]
    lines += [f"# {printable(line)}" for line in heading_lines(estimate)]
    for node in estimate.rows("nodes"):
        lines += ["node {", *(f"  {line}" for line in graph.fields(node)), "}"]
    return "\n".join(lines) + "\n"


class _Graph:
    def __init__(self, estimate: Estimate) -> None:
        nodes: list[NodeRow] = estimate.rows("nodes")
        self._tensors: dict[str, TensorRow] = {tensor.name: tensor for tensor in estimate.rows("tensors")}
        self._ids = {node.name: index for index, node in enumerate(nodes)}
        self._ports = {
            tensor: (node.name, port) for node in nodes for port, tensor in enumerate(node.outputs)
        }
        self._earlier: dict[str, list[str]] = defaultdict(list)
        for source, target in estimate.edges:
            self._earlier[target].append(source)

    def fields(self, node: NodeRow) -> Iterator[str]:
        yield f"name: {_quoted(node.name)}"
        yield f"device: {_quoted(node.device)}"
        yield f"id: {self._ids[node.name]}"
        ports = [self._ports[tensor] for tensor in node.inputs if tensor in self._ports]
        for source, port in ports:
            yield f"input_info {{ preceding_node: {self._ids[source]} preceding_port: {port} }}"
        outputs = [self._tensors.get(tensor) for tensor in node.outputs]
        for tensor, shape in zip(outputs, node.output_shapes, strict=False):
            yield f"output_info {{ {' '.join(_output_fields(node, tensor, shape))} }}"
        read = {source for source, _ in ports}
        yield from (
            f"control_input: {self._ids[name]}" for name in self._earlier[node.name] if name not in read
        )
        if node.op == "Weight":
            yield f"persistent_memory_size: {_int64(node, sum(tensor.bytes for tensor in outputs if tensor))}"
        yield f"compute_cost: {_int64(node, node.time_s * 1e6)}"
        yield f"compute_time: {_int64(node, node.compute_time_s * 1e6)}"
        yield f"memory_time: {_int64(node, node.memory_time_s * 1e6)}"
        if node.inaccurate:
            yield "inaccurate: true"


def _output_fields(node: NodeRow, tensor: TensorRow | None, shape: Shape) -> Iterator[str]:
    if tensor:
        yield f"size: {_int64(node, tensor.bytes)}"
    # The default, 0, would say that the output shares the first input's memory.
    yield "alias_input_port: -1"
    yield " ".join(["shape {", *(f"dim {{ size: {_int64(node, size)} }}" for size in shape), "}"])
    if tensor and tensor.dtype in _DATA_TYPES:
        yield f"dtype: {_DATA_TYPES[tensor.dtype]}"


def _int64(node: NodeRow, amount: float) -> int:
    if amount >= 2**63:
        raise LimitError(f"A size or time of {node.name!r} does not fit CostGraphDef's 64 bits. Use .json.")
    return round(amount)


def _quoted(text: str) -> str:
    return f'"{CEscape(text.encode(errors="backslashreplace"), as_utf8=False)}"'
