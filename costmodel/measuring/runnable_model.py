"""From any graph that `estimate` takes to a model that onnxruntime can run, with the user's node names."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from google.protobuf.message import EncodeError
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, helper, inliner

from costmodel.binding.dimensions import Bindings
from costmodel.common.caveats import Reason
from costmodel.common.errors import FileError, LimitError, OptionError, suggest
from costmodel.estimator.engine import Estimator
from costmodel.estimator.options import read_bindings
from costmodel.estimator.result import Estimate
from costmodel.estimator.sources import GraphLike, checked_graph_of, load
from costmodel.frontends.checked_graph import CheckedGraph, wanted_tensors
from costmodel.frontends.onnx_reader import node_names, read_model
from costmodel.frontends.onnx_writer import USUAL_IR_VERSION, to_onnx
from costmodel.hardware.spec import Device
from costmodel.ir.program import Program
from costmodel.ir.stored_tensors import numpy_dtype
from costmodel.ir.tensor import Array, Shape
from costmodel.measuring.host_memory import check_room
from costmodel.measuring.onnx_subgraphs import all_graphs, all_nodes, stored_tensors, subgraphs
from costmodel.measuring.random_values import Filler
from costmodel.measuring.session import Runnable
from costmodel.measuring.weights import stored_bytes, supply_weights, without_weights

#: onnxruntime may have a kernel of its own for a function in these domains.
_RUNTIME_DOMAINS = ("", "ai.onnx", "com.microsoft")
#: Ends the name of a node inside a function, so that what the inliner appends can be taken off again.
_END_OF_NAME = "\x1f"
#: Protobuf holds 2 GiB at most; the rest is room for the graph.
_INLINE_BYTES = 1800 << 20
#: Shapes, work and memory do not depend on the device.
_ANY_DEVICE = Device(name="any", kind="accelerator", memory_bandwidth_gb_s=1, peak_tflops={"float32": 1})


def with_unique_names(model: ModelProto, order: Sequence[str]) -> ModelProto:
    """`model`, changed in place or replaced, with local functions inlined and nodes named `parent/child`.

    `order` lists the top-level nodes in an order that they can run in.
    """
    functions = {
        (f.domain, f.name, f.overload): f for f in model.functions if f.domain not in _RUNTIME_DOMAINS
    }
    copies: list[FunctionProto] = []

    def name_nodes(nodes: Sequence[NodeProto], prefix: str, ending: str) -> None:
        for node, name in zip(nodes, node_names(nodes), strict=True):
            node.name = prefix + name + ending
            for body in subgraphs(node):
                name_nodes(body.node, f"{prefix}{name}/", ending)
            if function := functions.get((node.domain, node.op_type, node.overload)):
                # Each call gets a copy of its function, whose nodes can then be named after that call.
                copy = FunctionProto()
                copy.CopyFrom(function)
                copy.name = node.op_type = f"{function.name}_call{len(copies)}"
                copies.append(copy)
                name_nodes(copy.node, f"{prefix}{name}/", _END_OF_NAME)

    name_nodes(model.graph.node, "", "")
    positions = {name: position for position, name in enumerate(order)}
    model.graph.node.sort(key=lambda node: positions[node.name])
    if not copies:
        return model
    kept = [function for function in model.functions if function.domain in _RUNTIME_DOMAINS]
    del model.functions[:]
    model.functions.extend(kept + copies)
    imported = {entry.domain for entry in model.opset_import}
    needed = {entry.domain: entry for copy in copies for entry in copy.opset_import}
    model.opset_import.extend(entry for domain, entry in needed.items() if domain not in imported)
    inlined = inliner.inline_selected_functions(model, [(copy.domain, copy.name) for copy in copies])
    for node in all_nodes(inlined.graph):
        node.name = node.name.partition(_END_OF_NAME)[0]
    return inlined


def lower_ir_version(model: ModelProto) -> None:
    """onnx stamps a new model with its own version, which onnxruntime refuses until it has caught up."""
    needed = helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    model.ir_version = min(model.ir_version, max(needed, USUAL_IR_VERSION))


def bind_inputs(graph: GraphProto, shapes: Mapping[str, Shape]) -> None:
    """Make the input shapes static, as a runtime fuses differently when they are not."""
    resized = False
    for declared in graph.input:
        if declared.name in shapes and declared.type.HasField("tensor_type"):
            kind, shape = declared.type.tensor_type, shapes[declared.name]
            resized |= any(
                0 < dim.dim_value != size for dim, size in zip(kind.shape.dim, shape, strict=False)
            )
            declared.type.CopyFrom(helper.make_tensor_type_proto(kind.elem_type, shape))
    if resized:  # What the file says of other tensors was for the old size.
        for inner in all_graphs(graph):
            del inner.value_info[:]
            for output in inner.output:
                if output.type.HasField("tensor_type"):
                    output.type.tensor_type.ClearField("shape")


def keep_outputs(graph: GraphProto, outputs: Iterable[str]) -> None:
    """Make `outputs` the graph's, and drop the nodes, inputs and weights that they do not need."""
    del graph.output[:]
    graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))
    needed = {output.name for output in graph.output}
    for position in reversed(range(len(graph.node))):
        node = graph.node[position]
        if needed.isdisjoint(filter(None, node.output)):
            del graph.node[position]
        else:
            needed.update(node.input)
            for body in subgraphs(node):
                needed.update(name for inner in all_nodes(body) for name in inner.input)
    for listed in (graph.input, graph.initializer):
        for position in reversed(range(len(listed))):
            if listed[position].name not in needed:
                del listed[position]


@dataclass(eq=False)
class Analysis:
    """Works out a graph's shapes, work and memory under one set of options."""

    checked: CheckedGraph
    options: dict[str, Any]

    def __post_init__(self) -> None:
        self._estimator = Estimator(_ANY_DEVICE, runtime="plain", **self.options)

    def program(self) -> Program:
        return self._estimator.program(self.checked)

    def ideal(self, **options: Any) -> Estimate:
        return self._estimator.estimate(self.checked, **options)


@dataclass(eq=False)
class Prepared:
    runnable: Runnable
    #: The model as it runs, without its weights' data.
    outline: ModelProto
    analysis: Analysis
    made_up_weights: int
    #: Reasons why the run may not be the one that the user has in mind.
    doubts: tuple[str, ...]


def prepare(
    graph: GraphLike, *, inputs: Mapping[str, Any] | None = None, seed: int = 0, **binding: Any
) -> Prepared:
    """Bind the input shapes, supply the weights and make the inputs. `.runnable.open()` starts a session.

    `binding` holds `dims`, `batch`, `shapes`, `values` and `outputs`, as `estimate` takes them.
    """
    loaded = load(graph)
    checked = checked_graph_of(loaded)
    given = _given_inputs(checked, inputs)
    analysis = Analysis(checked, binding | {"shapes": _with_given_shapes(read_bindings(binding), given)})
    ideal, program, bindings = analysis.ideal(), analysis.program(), read_bindings(analysis.options)
    check_room(ideal)

    shapes = {name: value.tensor.shape for name, value in program.values.items()}
    path = Path(graph) if isinstance(graph, str | os.PathLike) and os.path.isfile(graph) else None
    model = read_model(path) if path else ModelProto()
    if not path:
        model.CopyFrom(graph if isinstance(graph, ModelProto) else to_onnx(loaded, shapes))
    model = with_unique_names(model, [definition.name for definition in checked.definitions])
    if bindings.outputs is not None:
        keep_outputs(model.graph, wanted_tensors(checked, bindings.outputs))
    bind_inputs(model.graph, shapes)
    lower_ir_version(model)

    stored = {name: tuple(held.dims) for name, held in stored_tensors(model)}
    filler = Filler(model.graph, stored | shapes, seed)
    feeds = _feeds(model.graph, program, {**bindings.values, **given}, filler)
    runnable = Runnable(checked.name, TemporaryDirectory(prefix="costmodel-"), feeds)
    made_up = _write(model, runnable.path, path, filler, bindings.values)
    invented = made_up > 0 or not feeds.keys() <= {*bindings.values, *given}
    doubts = _doubts(ideal, program, invented, bindings.values.keys() - feeds.keys() - stored.keys())
    return Prepared(runnable, without_weights(model), analysis, made_up, tuple(doubts))


def _given_inputs(checked: CheckedGraph, inputs: Mapping[str, Any] | None) -> dict[str, Any]:
    """Arrays of the declared types. A list of arrays stays one, for an input that is a sequence."""
    if not isinstance(inputs, Mapping | None):
        raise OptionError(f"inputs must be a mapping from an input's name to an array, not {inputs!r:.60}.")
    sources = {source.tensor: source for source in checked.sources if source.op == "Input"}
    given: dict[str, Any] = {}
    for name, value in (inputs or {}).items():
        if name not in sources:
            raise OptionError(f"inputs: the graph has no input {name!r}. {suggest(name, sources)}")
        source = sources[name]
        if source.shape is None and isinstance(value, list):
            given[name] = value
            continue
        try:
            given[name] = np.asarray(value).astype(numpy_dtype(source.dtype), order="C", casting="same_kind")
        except (TypeError, ValueError) as error:
            raise OptionError(f"inputs: {name!r} must be an array of {source.dtype} ({error}).") from error
    return given


def _with_given_shapes(bindings: Bindings, given: Mapping[str, Any]) -> dict[str, Shape]:
    shapes = dict(bindings.shapes)
    for name, value in given.items():
        if isinstance(value, np.ndarray) and shapes.setdefault(name, value.shape) != value.shape:
            raise OptionError(
                f"inputs: {name!r} has the shape {value.shape}, but shapes= gives {shapes[name]}."
            )
    return shapes


def _feeds(graph: GraphProto, program: Program, given: Mapping[str, Any], filler: Filler) -> dict[str, Any]:
    declared = {info.name: info.type for info in graph.input}
    feeds = {}
    for value in program.inputs:
        name, dtype, shape = value.name, value.tensor.dtype, value.tensor.shape
        if name not in declared:
            continue
        if declared[name].HasField("tensor_type"):
            drawn = given[name] if name in given else filler.draw(name, dtype, shape, is_input=True)
            feeds[name] = np.resize(drawn, shape).astype(numpy_dtype(dtype), copy=False)
        elif name in given:
            feeds[name] = given[name]
        elif not declared[name].HasField("optional_type"):
            raise OptionError(f"Input {name!r} is not a tensor, so it cannot be made up. Give it in inputs=.")
    return feeds


def _write(
    model: ModelProto, target: Path, origin: Path | None, filler: Filler, values: Mapping[str, Array]
) -> int:
    """Save `model` with all its weights. Returns how many were made up."""
    large = sum(stored_bytes(stored) for _, stored in stored_tensors(model)) > _INLINE_BYTES
    try:
        with target.with_suffix(".data").open("wb") if large else nullcontext() as spill:
            made_up = supply_weights(model, origin, filler, values, spill)
        target.write_bytes(model.SerializeToString())
    except OSError as error:
        raise FileError(
            f"Cannot write {target}: {error.strerror}. Set TMPDIR to a folder with room."
        ) from error
    except EncodeError as error:
        raise LimitError("The model holds over 2 GiB itself. Save it with external data first.") from error
    return made_up


def _doubts(ideal: Estimate, program: Program, invented: bool, unset_values: set[str]) -> Iterator[str]:
    for guess in dict.fromkeys(guess for value in program.inputs for guess in value.guesses):
        yield f"An input's size is unbound: {guess.detail}. Give {guess.fix}."
    if unset_values:
        yield f"values= cannot set {min(unset_values)!r} in a real run, which computes it. Set the inputs."
    steered = (Reason.DATA_DEPENDENT_SIZE, Reason.UNKNOWN_BRANCH, Reason.UNKNOWN_TRIP_COUNT)
    first = next((caveat for caveat in ideal.rows("caveats") if caveat.reason in steered), None)
    if first and invented:
        yield (
            f"Sizes or control flow depend on data (first at {first.nodes[0]!r}), and weights or inputs were "
            "made up, so a real run may differ. Put the weights beside the model, and give inputs=."
        )
