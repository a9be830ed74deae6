"""The gradient rules, by family, after PyTorch's derivatives.yaml. Importing this package registers them.

A rule emits the kernels that autograd runs. What they read of the forward step is what autograd saves.
"""

from costmodel.ops.gradients import aten, fused, movement, pointwise, products, statistics  # noqa: F401
