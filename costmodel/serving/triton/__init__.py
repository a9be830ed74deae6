"""Triton Inference Server: its configs, its schedulers, its statistics, and plans for it."""
