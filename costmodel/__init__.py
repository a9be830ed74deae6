"""How long an ML graph takes on a device, why, and whether it fits, without running it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from costmodel.common.errors import CostModelError as CostModelError

if TYPE_CHECKING:
    from costmodel import serving as serving
    from costmodel import zoo as zoo
    from costmodel.calibration.api import calibrate as calibrate
    from costmodel.calibration.gpu.card_fit import fit_card as fit_card
    from costmodel.calibration.refining.api import refine as refine
    from costmodel.estimator.engine import Estimator as Estimator
    from costmodel.estimator.engine import estimate as estimate
    from costmodel.estimator.result import Estimate as Estimate
    from costmodel.estimator.sources import load as load
    from costmodel.estimator.sources import save_graph as save_graph
    from costmodel.frontends.pytorch.reader import from_torch as from_torch
    from costmodel.hardware.catalog import device as device
    from costmodel.hardware.catalog import devices as devices
    from costmodel.hardware.cluster import Cluster as Cluster
    from costmodel.hardware.parallel import Parallel as Parallel
    from costmodel.hardware.spec import Device as Device
    from costmodel.ir.node import Node as Node
    from costmodel.ir.work import OpCost as OpCost
    from costmodel.measuring.api import measure as measure
    from costmodel.passes.training.options import Training as Training
    from costmodel.planning.advice.result import Advice as Advice
    from costmodel.planning.advice.search import advise as advise
    from costmodel.planning.generation import LlmEstimate as LlmEstimate
    from costmodel.planning.generation import estimate_llm as estimate_llm
    from costmodel.planning.largest_batch import LargestBatch as LargestBatch
    from costmodel.planning.largest_batch import max_batch as max_batch
    from costmodel.planning.layouts.plan import plan_training as plan_training
    from costmodel.planning.layouts.result import TrainingPlan as TrainingPlan
    from costmodel.planning.pipeline_result import PipelineEstimate as PipelineEstimate
    from costmodel.planning.pipelines import Part as Part
    from costmodel.planning.pipelines import estimate_pipeline as estimate_pipeline
    from costmodel.planning.sizing import size_device as size_device
    from costmodel.planning.sweeping import sweep as sweep
    from costmodel.profiles.budget import Budget as Budget
    from costmodel.profiles.budget import check_budget as check_budget
    from costmodel.profiles.comparison import Comparison as Comparison
    from costmodel.profiles.profile import Profile as Profile
    from costmodel.profiles.readers import read_profile as read_profile
    from costmodel.profiles.side_by_side import compare as compare
    from costmodel.reports.export import write_report as write_report
    from costmodel.reports.saved import read_report as read_report
    from costmodel.schedule.scheduler import ReadyQueue as ReadyQueue
    from costmodel.schedule.scheduler import Task as Task

__version__ = "0.1.0"

# Names load on first use, so that a command pays only for what it needs.
_HOMES = {
    "Advice": "planning.advice.result",
    "Budget": "profiles.budget",
    "Cluster": "hardware.cluster",
    "Comparison": "profiles.comparison",
    "Device": "hardware.spec",
    "Estimate": "estimator.result",
    "Estimator": "estimator.engine",
    "LargestBatch": "planning.largest_batch",
    "LlmEstimate": "planning.generation",
    "Node": "ir.node",
    "OpCost": "ir.work",
    "Parallel": "hardware.parallel",
    "Part": "planning.pipelines",
    "PipelineEstimate": "planning.pipeline_result",
    "Profile": "profiles.profile",
    "ReadyQueue": "schedule.scheduler",
    "Task": "schedule.scheduler",
    "Training": "passes.training.options",
    "TrainingPlan": "planning.layouts.result",
    "advise": "planning.advice.search",
    "calibrate": "calibration.api",
    "check_budget": "profiles.budget",
    "compare": "profiles.side_by_side",
    "device": "hardware.catalog",
    "devices": "hardware.catalog",
    "estimate": "estimator.engine",
    "estimate_llm": "planning.generation",
    "estimate_pipeline": "planning.pipelines",
    "fit_card": "calibration.gpu.card_fit",
    "from_torch": "frontends.pytorch.reader",
    "load": "estimator.sources",
    "max_batch": "planning.largest_batch",
    "measure": "measuring.api",
    "plan_training": "planning.layouts.plan",
    "read_profile": "profiles.readers",
    "read_report": "reports.saved",
    "refine": "calibration.refining.api",
    "save_graph": "estimator.sources",
    "size_device": "planning.sizing",
    "sweep": "planning.sweeping",
    "write_report": "reports.export",
}
__all__ = ["CostModelError", *_HOMES]

if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

    def __getattr__(name: str) -> Any:
        if name in ("serving", "zoo"):
            return import_module(f"costmodel.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'costmodel' has no attribute {name!r}")
        return getattr(import_module(f"costmodel.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted([*__all__, "serving", "zoo"])
