"""How far to trust a run: the band around its latency, and what else a reader should know."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, TypeGuard

from costmodel.common.caveats import GUESSED_SIZES
from costmodel.estimator.fallback import accelerator_notes, fallback_notes
from costmodel.estimator.run import Run
from costmodel.estimator.setup import DeviceSetup
from costmodel.estimator.tasks import KernelTask
from costmodel.estimator.training import training_notes
from costmodel.hardware.cluster import DEFAULT_LINK_GB_S
from costmodel.ir.work import Trait
from costmodel.timing import sustained
from costmodel.timing.link import host_link
from costmodel.timing.model import DependsOnHost

if TYPE_CHECKING:
    from costmodel.estimator.distributed.training_run import ParallelStep

#: A run gets a note where it waits for its host for more than this of its time.
_NOTED_WAIT_SHARE = 0.25
#: The runs that validate the band have no more than this of their time marked, or in work that they lack.
_MOST_UNVALIDATED_SHARE = 0.1
_VALIDATED_ON_GPUS = frozenset({"float32", "tf32", "float16", "bfloat16"})
_HOST_BOUND = (
    "The GPU waits for the host to issue kernels, so the latency depends on your CPU. host_cpu= names it, "
    "and cuda_graph=True takes the host out of the run."
)


class HostPart(NamedTuple):
    """A run's latency, how long its device waits for the host, and when the host has issued all."""

    latency_s: float
    waiting_s: float
    issuing_s: float

    def interval_s(self, band: tuple[float, float], host_spread: tuple[float, float]) -> tuple[float, float]:
        """The run lasts as long as the slower of device and host, and each may be off by its own factor."""
        latency_s, waiting_s, issuing_s = self
        busy_s = latency_s - waiting_s
        low_s = max(busy_s * band[0], issuing_s / host_spread[0])
        return min(low_s, latency_s * band[0]), max(latency_s * band[1], issuing_s * host_spread[1])


def host_part(run: Run) -> HostPart:
    issuing_s = max([task.issued_s for task in run.order if task.issue_s], default=0.0)
    return HostPart(run.latency_s, _waiting_s(run), issuing_s)


def interval_s(run: Run) -> tuple[float, float] | None:
    """From the validation errors of runs like this one, widened where a slower or faster host would show."""
    setup, model = run.setups[0], run.models[0]
    if _is_a_parallel_step(run):
        from costmodel.estimator.distributed import evidence

        return evidence.interval_s(run)
    band = model.interval(setup.evidence)
    if band is None or not _is_validated(run):
        return None
    host = setup.settings.host_cpu
    spread = (
        model.host_spread(bool(host and host.is_measured)) if isinstance(model, DependsOnHost) else (1, 1)
    )
    return host_part(run).interval_s(band, spread)


def _is_a_parallel_step(run: Run) -> TypeGuard["ParallelStep"]:
    layout = run.setups[0].layout
    return bool(run.step and layout and layout.cluster.count > 1)


def _is_validated(run: Run) -> bool:
    setup, latency_s = run.setups[0], run.latency_s
    if run.step:
        return False
    if len(run.setups) > 1 or any(c.reason in GUESSED_SIZES for found in run.caveats.values() for c in found):
        return False
    unlike_s = sum([task.duration_s for task in run.order if _is_unlike_any_measured(task, setup)])
    return unlike_s + run.share_of(run.caveats) * latency_s <= _MOST_UNVALIDATED_SHARE * latency_s


def _is_unlike_any_measured(task: KernelTask, setup: DeviceSetup) -> bool:
    work, host = task.kernel.work, setup.runtime.host
    if work.collective or Trait.OPAQUE in work.traits or work.time_s is not None:
        return True
    if task.is_transfer or setup.device.kind != "gpu":
        return task.is_transfer and not setup.is_launched
    if _is_float32_attention(task):
        return True
    # Of the measured models, only engines that were built ahead ran in int8.
    is_measured = work.dtype in _VALIDATED_ON_GPUS or (work.dtype == "int8" and bool(host and host.prepared))
    return bool(work.gemms) and (not is_measured or bool(work.weight_dtype))


def _is_float32_attention(task: KernelTask) -> bool:
    return task.kernel.work.attention is not None and task.kernel.work.dtype in ("float32", "tf32")


def _waiting_s(run: Run) -> float:
    """A CPU's only wait is the overhead of the call."""
    return run.host_wait_s if any(task.issue_s for task in run.order) else 0.0


def notes(run: Run) -> Iterator[str]:
    yield from run.program.notes
    yield from fallback_notes(list(run.fallback_rows()))
    for setup, model in zip(run.setups, run.models, strict=True):
        yield from model.notes
        yield from setup.runtime.notes(setup.device)
        if (
            (refined := setup.device.refined)
            and refined.runtimes
            and setup.runtime.name not in refined.runtimes
        ):
            yield (
                f"{setup.device.name} was refined under {', '.join(refined.runtimes)}, so its terms "
                f"are those of that runtime's kernels, and may not suit {setup.runtime.name}."
            )
        yield from accelerator_notes(setup)
        if setup.settings.include_transfers and setup.device.kind != "cpu" and not host_link(setup.device):
            yield f"The spec of {setup.device.name} has no host_link_gb_s, so no copies are counted."
        if setup.settings.cuda_graph and not setup.cuda_graph:
            yield f"{setup.runtime.name} on {setup.device.name} has no CUDA graphs to replay."
    if host := run.setups[0].settings.host_cpu:
        if not any(setup.is_launched for setup in run.setups):
            yield "host_cpu changes nothing here, as no host launches kernels on a GPU."
        elif not host.is_measured:
            yield (
                f"The launch time of {host.name} is taken from its clock, as {host.slowness:.2g} times the "
                "reference host's. 'costmodel calibrate' on that CPU measures it, if PyTorch is installed."
            )
    if training := run.setups[0].settings.training:
        yield from training_notes(run.stored, training)
    if layout := run.setups[0].layout:
        yield from layout.notes(run.setups[0].settings.bindings)
    if run.setups[0].training_fit:
        attention_s = sum(task.duration_s for task in run.order if task.kernel.work.attention)
        share = attention_s and attention_s / sum(task.duration_s for task in run.order)
        yield from sustained.notes(run.setups[0].device, run.setups[0].trainer_fit, share)
    if _is_a_parallel_step(run):
        from costmodel.estimator.distributed import evidence

        yield from evidence.notes(run)
    used = {task.lane for task in run.order if task.is_transfer} if run.cluster else set()
    for first, second in run.cluster.assumed_pairs() if run.cluster and used else ():
        if {f"{first}->{second}", f"{second}->{first}"} & used:
            yield f"The link of {first} and {second} is taken as link_gb_s={DEFAULT_LINK_GB_S:g}."
    launched = {setup.name for setup in run.setups if setup.is_launched}
    attending_s = sum([t.duration_s for t in run.order if t.lane in launched and _is_float32_attention(t)])
    if attending_s > _MOST_UNVALIDATED_SHARE * run.latency_s:
        share = attending_s / run.latency_s
        yield f"No measurement checks fused attention in float32, which is {share:.0%} of the time."
    if _waiting_s(run) > _NOTED_WAIT_SHARE * run.latency_s:
        yield _HOST_BOUND
