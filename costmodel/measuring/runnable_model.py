"""From any graph that `estimate` takes to a model that onnxruntime can run, with the user's node names."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from google.protobuf.message import EncodeError
from onnx import GraphProto, ModelProto

from costmodel.binding.dimensions import Bindings
from costmodel.common.caveats import Reason
from costmodel.common.errors import FileError, LimitError, OptionError, suggest
from costmodel.estimator.engine import Estimator
from costmodel.estimator.options import read_bindings
from costmodel.estimator.result import Estimate
from costmodel.estimator.sources import GraphLike, checked_graph_of, load
from costmodel.frontends.checked_graph import CheckedGraph, wanted_tensors
from costmodel.frontends.onnx_reader import read_model
from costmodel.frontends.onnx_writer import to_onnx
from costmodel.hardware.spec import Device
from costmodel.ir.program import Program
from costmodel.ir.stored_tensors import numpy_dtype
from costmodel.ir.tensor import Array, Shape
from costmodel.measuring.onnx_editing import (
    bind_inputs,
    keep_outputs,
    lower_ir_version,
    stored_tensors,
    with_unique_names,
)
from costmodel.measuring.session import Runnable
from costmodel.measuring.tensor_values import RandomValues, stored_bytes, supply_weights, without_weights
from costmodel.measuring.this_machine import check_room

#: Protobuf holds 2 GiB at most; the rest is room for the graph.
_INLINE_BYTES = 1800 << 20
#: Shapes, work and memory do not depend on the device.
_ANY_DEVICE = Device(name="any", kind="accelerator", memory_bandwidth_gb_s=1, peak_tflops={"float32": 1})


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
    weightless: ModelProto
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
    random_values = RandomValues(model.graph, stored | shapes, seed)
    feeds = _feeds(model.graph, program, {**bindings.values, **given}, random_values)
    runnable = Runnable(checked.name, TemporaryDirectory(prefix="costmodel-"), feeds)
    made_up = _write(model, runnable.path, path, random_values, bindings.values)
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


def _feeds(
    graph: GraphProto, program: Program, given: Mapping[str, Any], random_values: RandomValues
) -> dict[str, Any]:
    declared = {info.name: info.type for info in graph.input}
    feeds = {}
    for value in program.inputs:
        name, dtype, shape = value.name, value.tensor.dtype, value.tensor.shape
        if name not in declared:
            continue
        if declared[name].HasField("tensor_type"):
            drawn = given[name] if name in given else random_values.draw(name, dtype, shape, is_input=True)
            feeds[name] = np.resize(drawn, shape).astype(numpy_dtype(dtype), copy=False)
        elif name in given:
            feeds[name] = given[name]
        elif not declared[name].HasField("optional_type"):
            raise OptionError(f"Input {name!r} is not a tensor, so it cannot be made up. Give it in inputs=.")
    return feeds


def _write(
    model: ModelProto,
    target: Path,
    origin: Path | None,
    random_values: RandomValues,
    values: Mapping[str, Array],
) -> int:
    """Save `model` with all its weights. Returns how many were made up."""
    large = sum(stored_bytes(stored) for _, stored in stored_tensors(model)) > _INLINE_BYTES
    try:
        with target.with_suffix(".data").open("wb") if large else nullcontext() as spill:
            made_up = supply_weights(model, origin, random_values, values, spill)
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
