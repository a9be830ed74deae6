"""Timing probes in onnxruntime, each as an ONNX model with its own buffers."""

import mmap
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from math import ceil, prod
from tempfile import TemporaryDirectory

import numpy as np
from onnx import ModelProto, helper, numpy_helper

from costmodel.calibration.cpu.probe import Input, Op, Operand, Probe, Weight
from costmodel.common.errors import GraphError
from costmodel.common.extras import require
from costmodel.estimator.engine import Estimator
from costmodel.hardware.spec import Device
from costmodel.ir.program import Program
from costmodel.ir.tensor import CODES, Array, Tensor
from costmodel.ir.work import Work
from costmodel.measuring.other_processes import running_s
from costmodel.measuring.session import Runnable
from costmodel.runtimes.onnxruntime.pipeline import ONNXRUNTIME
from costmodel.timing.cpu.machine import MIB
from costmodel.timing.cpu.model import CpuModel
from costmodel.timing.model import Conditions

_OPSETS = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
_IR_VERSION = 10
_POOL_ELEMENTS = 1 << 22
_MASK_PERIOD = 128
#: Keeps a few layers' activations far from both overflow and the slow denormal numbers.
_WEIGHT_SCALE = 0.1
#: Operands start this far apart within a page, or their loads and stores would be taken to overlap.
_STAGGER_BYTES = 11 * 64
#: A probe is repeated until it takes this long for each thread, so that the call itself weighs little.
_SHORTEST_S = 0.3e-3
_MOST_COPIES = 24
#: After the first, cold run, a turn is at most this many runs, and ends once it has lasted so long.
_WARM_RUNS = 3
_TURN_S = 4e-3
#: Otherwise a pool's idle threads spin on, and slow the next probe.
_SESSION_CONFIG = {"session.force_spinning_stop": "1"}


class RandomData:
    """Cuts arrays from one random block. Each starts elsewhere, because onnxruntime shares equal weights."""

    def __init__(self) -> None:
        self._generator = np.random.default_rng(0)
        self._unit = self._generator.random(_POOL_ELEMENTS, np.float32)
        self._weights = (self._unit - 0.5) * 2 * _WEIGHT_SCALE

    def weight(self, weight: Weight) -> Array:
        pool = self._weights if weight.dtype == "float32" else self._weights.view(weight.dtype)
        return self._cut(pool, weight.shape)

    def feed(self, source: Input) -> Array:
        low, high = source.bounds
        unit = self._cut(self._unit, source.shape)
        if source.dtype == "bool":
            # Real masks come in long runs, which the branch predictor follows.
            return np.arange(unit.size).reshape(unit.shape) % _MASK_PERIOD < _MASK_PERIOD // 2
        return np.asarray(low + unit * (high - low), source.dtype)

    def _cut(self, pool: Array, shape: tuple[int, ...]) -> Array:
        start, size = int(self._generator.integers(len(pool) // 4)), prod(shape)
        tail = pool[start : start + size]
        return tail.reshape(shape) if len(tail) == size else np.resize(tail, shape)


class ProbeModel:
    """`copies` unconnected copies of a probe. Copy 3 of the tensor `t` is named `t.3`."""

    def __init__(self, probe: Probe, copies: int, data: RandomData) -> None:
        self.proto: ModelProto = helper.make_model(
            helper.make_graph([], probe.family, [], []), opset_imports=_OPSETS, ir_version=_IR_VERSION
        )
        self.inputs: dict[str, Input] = {}
        self._data = data
        for copy in range(copies):
            self._copy = copy
            self._names: dict[int, str] = {}
            self._name_of(probe.result)
            outputs = self.proto.graph.node[-1].output
            self.proto.graph.output.extend(helper.make_empty_tensor_value_info(name) for name in outputs)

    def _name_of(self, operand: Operand) -> str:
        if operand is None:
            return ""
        if id(operand) not in self._names:
            name = self._names[id(operand)] = f"t{len(self._names)}.{self._copy}"
            self._define(name, operand)
        return self._names[id(operand)]

    def _define(self, name: str, operand: Input | Weight | Op | Array) -> None:
        graph = self.proto.graph
        if isinstance(operand, Input):
            self.inputs[name] = operand
            graph.input.append(helper.make_tensor_value_info(name, CODES[operand.dtype], operand.shape))
        elif isinstance(operand, Op):
            domain, _, op = operand.op.rpartition(".")
            inputs = [self._name_of(inner) for inner in operand.operands]
            outputs = [name, *(f"o{index}{name}" for index in range(1, operand.outputs))]
            graph.node.append(helper.make_node(op, inputs, outputs, name, domain=domain, **operand.attrs))
        else:
            array = self._data.weight(operand) if isinstance(operand, Weight) else operand
            graph.initializer.append(numpy_helper.from_array(array, name))


def original(name: str) -> str:
    """The name, in the first copy, of any copy's tensor."""
    return f"{name.partition('.')[0]}.0"


class Buffers:
    """Probes share their buffers, which saves gigabytes."""

    def __init__(self, data: RandomData) -> None:
        self._data = data
        self._shared: dict[Hashable, Array] = {}

    def lend(self, operands: Mapping[str, Input], results: Mapping[str, Tensor]) -> dict[str, Array]:
        zeros = {name: Input(result.shape, result.dtype, (0, 0)) for name, result in results.items()}
        lent = {}
        for position, (name, wanted) in enumerate({**operands, **zeros}.items()):
            size = prod(wanted.shape)
            capacity = 1 << size.bit_length()
            key = position, capacity, wanted.dtype, wanted.bounds, name in results
            if key not in self._shared:
                fed = self._data.feed(replace(wanted, shape=(capacity,)))
                self._shared[key] = _in_small_pages(fed, position)
            lent[name] = self._shared[key][:size].reshape(wanted.shape)
        return lent


def _in_small_pages(array: Array, position: int) -> Array:
    """numpy asks for huge pages, which onnxruntime's own tensors do not get."""
    offset = position * _STAGGER_BYTES
    copy = np.frombuffer(mmap.mmap(-1, offset + array.nbytes + 1), array.dtype, array.size, offset)
    copy[:] = array
    return copy


@dataclass(eq=False)
class Trial:
    """A probe at one thread count: the kernels that it runs, and its time in each round."""

    probe: Probe
    threads: int
    #: Those of one copy.
    works: list[Work]
    copies: int
    weight_bytes: int
    run: Callable[[], object]
    cold_s: list[float] = field(default_factory=list)
    warm_s: list[float] = field(default_factory=list)

    def take_turn(self) -> None:
        times = [running_s(self.run, self.threads) for _ in range(2)]
        while len(times) <= _WARM_RUNS and sum(times) < _TURN_S:
            times.append(running_s(self.run, self.threads))
        self.cold_s.append(times[0])
        self.warm_s.append(min(times[1:]))


class Bench:
    """Opens trials on `host`, whose default costs are good enough to size them."""

    def __init__(self, host: Device) -> None:
        self._data = RandomData()
        self._buffers = Buffers(self._data)
        self._estimator = Estimator(host)
        self._rough_model = CpuModel(host, Conditions(ONNXRUNTIME.host, True, threads=1))

    def open(self, probe: Probe, threads: int) -> Trial:
        single = ProbeModel(probe, 1, self._data)
        lowered = self._estimator.estimate(single.proto)._run.lowered
        program, works = lowered.program, [kernel.work for kernel in lowered.kernels if not kernel.elided]
        weight_bytes = sum(weight.tensor.bytes for weight in program.weights)
        copies = self._copies(probe, threads, works, weight_bytes)
        model = single if copies == 1 else ProbeModel(probe, copies, self._data)
        run = self._runner(model, program, threads)
        return Trial(probe, threads, works, copies, copies * weight_bytes, run)

    def _copies(self, probe: Probe, threads: int, works: list[Work], weight_bytes: int) -> int:
        if probe.weights_mib:
            return min(ceil(probe.weights_mib * MIB / weight_bytes), 4 * _MOST_COPIES)
        if probe.single:
            return 1
        rough_s = sum(self._rough_model.time(work).time_s for work in works)
        return min(ceil(_SHORTEST_S * min(threads, 4) ** 2 / rough_s), _MOST_COPIES)

    def _runner(self, model: ProbeModel, first: Program, threads: int) -> Callable[[], object]:
        """All copies read and write the buffers of the `first`, as a model's layers reuse theirs."""
        name = f"a {model.proto.graph.name} probe"
        with (folder := TemporaryDirectory(prefix="costmodel-")):
            runnable = Runnable(name, folder, {})
            runnable.path.write_bytes(model.proto.SerializeToString())
            native = runnable.open(threads, config=_SESSION_CONFIG).native
        wrap = require("onnxruntime", "measure").OrtValue.ortvalue_from_numpy
        operands = {name: source for name, source in model.inputs.items() if name == original(name)}
        results = {value.name: value.tensor for value in first.outputs}
        arrays = self._buffers.lend(operands, results)
        values, binding = {name: wrap(array) for name, array in arrays.items()}, native.io_binding()
        for operand in model.inputs:
            binding.bind_ortvalue_input(operand, values[original(operand)])
        for result in model.proto.graph.output:
            binding.bind_ortvalue_output(result.name, values[original(result.name)])
        try:
            native.run_with_iobinding(binding)
        except RuntimeError as error:
            raise GraphError(f"onnxruntime cannot run {name}: {error}") from error
        # The binding only borrows the buffers, so the closure keeps them alive.
        return lambda: (native.run_with_iobinding(binding), values)
