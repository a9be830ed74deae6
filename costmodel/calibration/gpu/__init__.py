"""Fitting the GPU time model to measured kernels and whole models. docs/gpu.md describes the tables."""

from costmodel.calibration.gpu.card_fit import fit_card

__all__ = ["fit_card"]
