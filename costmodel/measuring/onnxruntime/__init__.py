"""Measuring under onnxruntime."""
