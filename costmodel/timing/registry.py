"""Choosing a device's time model."""

from costmodel.hardware.spec import Device
from costmodel.timing.efficiency import AtEfficiency
from costmodel.timing.model import Conditions, TimeModel
from costmodel.timing.roofline import OpEstimator, Roofline, UserModel


def time_model(device: Device, conditions: Conditions, op_estimator: OpEstimator | None = None) -> TimeModel:
    """A spec that gives no cores or SMs has too little for more than a roofline."""
    if op_estimator is not None:
        return UserModel(device, op_estimator)
    if conditions.host and device.kind == "cpu" and device.cores:
        from costmodel.timing.cpu.model import CpuModel

        return CpuModel(device, conditions)
    if conditions.host and device.kind == "gpu" and device.sms:
        from costmodel.timing.gpu.model import GpuModel

        return GpuModel(device, conditions)
    at_peak: TimeModel = Roofline(device, conditions)
    if conditions.host and device.kind == "accelerator":
        from costmodel.timing.accelerator import AcceleratorModel

        at_peak = AcceleratorModel(device)
    refined = device.refined
    return AtEfficiency(at_peak, device, refined) if refined and refined.has_efficiencies else at_peak
