"""Single nodes with inferred outputs, for testing one rule at a time."""

import numpy as np
from onnx import helper, numpy_helper

from costmodel.ir.operator import operator
from costmodel.ir.stored_tensors import known_tensor, stored_tensor
from costmodel.ir.tensor import tensor
from costmodel.ops.inference import infer
from costmodel.ops.registry import work_of


def data(*shape, dtype="float32"):
    return tensor(dtype, shape)


def weight(*shape, dtype="float32"):
    return tensor(dtype, shape, True)


def known(value, dtype="int64"):
    return known_tensor(dtype, np.array(value, dtype))


def node(qualified_op, *inputs, outputs=1, opset=None, **attrs):
    domain, _, op = qualified_op.rpartition(".")
    inferred = infer(operator(op, domain, opset, attrs, outputs), inputs)
    if inferred.error:
        raise ValueError(inferred.error)
    return inferred.node


def work(*args, **kwargs):
    return work_of(node(*args, **kwargs))


def holding(arrays):
    return [None if a is None else stored_tensor(a.dtype.name, a.shape, a) for a in arrays]


def really_run(qualified_op, operands, count, attrs, opset, in_place=None):
    """The node's outputs from onnxruntime, which is told no shapes, so that its kernel decides them.

    `in_place` maps an output to the operand whose buffer it must share.
    """
    import onnxruntime as ort

    domain, _, op = qualified_op.rpartition(".")
    feeds = {f"x{index}": array for index, array in enumerate(operands) if array is not None}
    inputs = [f"x{index}" if array is not None else "" for index, array in enumerate(operands)]
    outputs = [f"y{index}" for index in range(count)]
    graph = helper.make_graph(
        [helper.make_node(op, inputs, outputs, domain=domain, **attrs)],
        op,
        [
            helper.make_tensor_value_info(n, numpy_helper.from_array(a).data_type, None)
            for n, a in feeds.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    if not in_place:
        return session.run(None, feeds)
    binding, held = session.io_binding(), {n: ort.OrtValue.ortvalue_from_numpy(a) for n, a in feeds.items()}
    for name, value in held.items():
        binding.bind_ortvalue_input(name, value)
    for index, name in enumerate(outputs):
        if index in in_place:
            binding.bind_ortvalue_output(name, held[inputs[in_place[index]]])
        else:
            binding.bind_output(name)
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()
