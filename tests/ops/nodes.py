"""Single nodes with inferred outputs, for testing one rule at a time."""

import numpy as np

from costmodel.ir.operator import operator
from costmodel.ir.stored_tensors import known_tensor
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
