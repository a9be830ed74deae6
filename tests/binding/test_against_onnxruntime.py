import numpy as np
import pytest

from costmodel import estimate
from tests.builders import ROUND
from tests.generated import random_model

onnxruntime = pytest.importorskip("onnxruntime")


@pytest.mark.parametrize("seed", range(60))
def test_every_shape_and_type_is_onnxruntimes(seed):
    proto = random_model(seed)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    arrays = session.run(None, {"x": np.zeros((3, 4, 24, 20), "float32")})
    real = {out.name: (a.shape, a.dtype.name) for out, a in zip(proto.graph.output, arrays, strict=True)}
    ours = {
        row.name: (row.shape, row.dtype)
        for row in estimate(proto, ROUND, batch=3, strict=True).rows("tensors")
    }
    assert {name: ours[name] for name in real} == real
