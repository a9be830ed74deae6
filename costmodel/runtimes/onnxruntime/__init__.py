"""Which kernels onnxruntime runs for a graph, predicted without importing it."""
