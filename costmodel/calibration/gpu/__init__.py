"""Fitting the GPU time model to measured kernels and whole models. docs/gpu.md describes the tables."""

from costmodel.calibration.gpu.card_fit import fit_card, fit_measured
from costmodel.calibration.gpu.kernel_list import kernel_list, measured_rows
from costmodel.calibration.gpu.observation import Measured
from costmodel.calibration.gpu.timing_tables import Row

__all__ = ["Measured", "Row", "fit_card", "fit_measured", "kernel_list", "measured_rows"]
