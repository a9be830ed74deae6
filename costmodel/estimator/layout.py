"""A parallel layout on a cluster: which devices it takes, and what each replica and stage gets."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from itertools import combinations

from costmodel.binding.dimensions import Bindings
from costmodel.common.errors import OptionError
from costmodel.estimator.module_paths import with_modules
from costmodel.hardware.cluster import Cluster, UniformCluster
from costmodel.hardware.parallel import Parallel
from costmodel.hardware.spec import Device
from costmodel.ir.program import Program
from costmodel.timing.collectives import link_between

#: Each has a lane, and a link to every other.
_MOST_STAGES = 256


@dataclass(frozen=True)
class Layout:
    parallel: Parallel
    cluster: UniformCluster

    @property
    def stage_devices(self) -> int:
        return self.parallel.devices // self.parallel.pp

    @property
    def stage_names(self) -> list[str]:
        stages = self.parallel.pp
        return [f"stage {index}" for index in range(stages)] if stages > 1 else [self.cluster.device.name]

    @property
    def title(self) -> str:
        return self.cluster.title

    def stages(self) -> Cluster | None:
        """One rank of each stage, with the link that it has to the next."""
        if self.parallel.pp == 1:
            return None
        rate, latency_s = link_between(self.cluster, self.stage_devices)
        links = dict.fromkeys(combinations(self.stage_names, 2), (rate / 1e9, latency_s))
        return Cluster(dict.fromkeys(self.stage_names, self.cluster.device), links=links)

    def of_a_replica(self, bindings: Bindings) -> Bindings:
        """With its share of the batch. Where none is given, each replica runs the graph as it stands."""
        replicas = self.parallel.dp

        def share(batch: int) -> int:
            if batch % replicas:
                raise OptionError(f"dp={replicas} does not divide the batch of {batch}.")
            return batch // replicas

        if replicas == 1:
            return bindings
        dims = {
            name: share(size) if "batch" in name.lower() else size for name, size in bindings.dims.items()
        }
        return replace(bindings, batch=bindings.batch and share(bindings.batch), dims=dims)

    def rank_program(self, whole: Program) -> Program:
        """For inference: a rank's share of every stage, each step on the stage that runs it."""
        from costmodel.passes.sharding.rank import shard
        from costmodel.passes.sharding.stages import place_in_stages

        parallel = self.parallel
        if parallel.zero:
            raise OptionError(f"zero={parallel.zero} divides the state of training, so it needs training=.")
        if parallel.devices == parallel.dp and parallel.ep == 1:
            return whole
        program = with_modules(whole) if parallel.pp > 1 else whole.fork()
        if parallel.pp > 1:
            place_in_stages(program, parallel, self.stage_names)
        shard(program, parallel)
        return program.freeze()

    @property
    def splits(self) -> Hashable:
        """Equal for the layouts in which one rank does the same with a layer."""
        own = self.parallel
        return own.tp, own.cp, own.ep, own.sequence_parallel

    @property
    def rank_key(self) -> Hashable:
        """Equal where that also takes the same time."""
        cluster = self.cluster
        return self.splits, self.parallel.overlap_tp, cluster.device, cluster.per_node, cluster.network_gb_s

    def notes(self, bindings: Bindings) -> Iterator[str]:
        cluster, device = self.cluster, self.cluster.device
        if self.parallel.dp > 1 and self.of_a_replica(bindings).key == bindings.key:
            yield f"No batch was given, so each of the {self.parallel.dp} replicas runs the graph as it is."
        if cluster.network_is_assumed:
            yield (
                f"Nodes of {cluster.per_node} are taken to have a network of {cluster.network_gb_s:g} GB/s. "
                "Cluster.of(..., per_node=, network_gb_s=) says otherwise."
            )
        if cluster.per_node > 2 and not cluster.is_direct(cluster.per_node, 1):
            yield (
                f"{device.name} cards exchange data over PCIe, where more than two of them run at rates that "
                "differ tenfold between hosts. The spec's [fitted_links] sets yours."
            )


def layout_of(target: Device | Cluster, parallel: Parallel | None, is_placed: bool) -> Layout | None:
    """None for a run that is not parallel. Identical devices that are given no layout are replicas."""
    if parallel is not None and is_placed:
        raise OptionError("parallel= places every node itself, so it cannot be given with placement=.")
    if isinstance(target, UniformCluster) and not is_placed:
        parallel = parallel or Parallel(dp=target.count)
    elif parallel is None:
        return None
    elif isinstance(target, Cluster):
        raise OptionError("parallel= needs identical devices: give one device, or Cluster.of(device, count).")
    cluster = target if isinstance(target, UniformCluster) else Cluster.of(target, parallel.devices)
    if parallel.devices != cluster.count:
        raise OptionError(
            f"{parallel} takes dp x tp x pp x cp = {parallel.devices} devices, "
            f"but the cluster has {cluster.count}."
        )
    if parallel.pp > _MOST_STAGES:
        raise OptionError(f"pp={parallel.pp} is more than the limit of {_MOST_STAGES} stages.")
    return Layout(parallel, cluster)
