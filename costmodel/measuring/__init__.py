"""Running a model for real, under onnxruntime or PyTorch."""
