"""Kernel times on GPUs. docs/gpu.md explains the terms."""
