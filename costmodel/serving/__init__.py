"""Latency and throughput under load: of a graph under Triton, and of a language model under its engine."""

from costmodel.serving.llm.plan import LlmPlan
from costmodel.serving.llm.planner import plan_llm
from costmodel.serving.llm.simulation import LlmSimulation, simulate_llm
from costmodel.serving.replay import Replay
from costmodel.serving.triton.config import ModelConfig, parse_config
from costmodel.serving.triton.ensembles.simulation import EnsembleSimulation, simulate_ensemble
from costmodel.serving.triton.estimated_times import BatchLatency, batch_latency
from costmodel.serving.triton.planner import Plan, plan
from costmodel.serving.triton.repository import read_config
from costmodel.serving.triton.simulation import Simulation, simulate
from costmodel.serving.triton.statistics import Statistics, read_stats
from costmodel.serving.workloads import Concurrency, Poisson

__all__ = [
    "BatchLatency",
    "Concurrency",
    "EnsembleSimulation",
    "LlmPlan",
    "LlmSimulation",
    "ModelConfig",
    "Plan",
    "Poisson",
    "Replay",
    "Simulation",
    "Statistics",
    "batch_latency",
    "parse_config",
    "plan",
    "plan_llm",
    "read_config",
    "read_stats",
    "simulate",
    "simulate_ensemble",
    "simulate_llm",
]
