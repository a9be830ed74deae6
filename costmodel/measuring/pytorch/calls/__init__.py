"""The PyTorch call that each common ONNX operator stands for."""

from costmodel.measuring.pytorch.calls import layers, movement, pointwise
from costmodel.measuring.pytorch.calls.table import TRANSLATIONS, Call, torch_dtype

__all__ = ["TRANSLATIONS", "Call", "layers", "movement", "pointwise", "torch_dtype"]
