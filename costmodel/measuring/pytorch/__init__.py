"""Measuring under PyTorch."""
