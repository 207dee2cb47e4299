"""Which GPU holds which rank: consecutive GPUs, by replica, stage, attention group and tp."""

from dataclasses import dataclass

from parallelism.plan import Plan
from topologies.cluster import Cluster


@dataclass(frozen=True)
class Placement:
    """Where one replica lies."""

    cluster: Cluster
    plan: Plan
    first_gpu: int = 0

    @property
    def gpus(self) -> range:
        return range(self.first_gpu, self.first_gpu + self.plan.replica_gpus)

    def stage(self, stage: int) -> range:
        return self.gpus[stage * self.plan.stage_gpus :][: self.plan.stage_gpus]

    def group(self, stage: int, group: int) -> range:
        return self.stage(stage)[group * self.plan.tp :][: self.plan.tp]

    @property
    def domains(self) -> tuple[int, ...]:
        """How the replica falls across NVLink domains. Replicas that agree cost the same."""
        first = self.cluster.domain(self.first_gpu)
        return tuple(self.cluster.domain(gpu) - first for gpu in self.gpus)


def place(cluster: Cluster, plan: Plan, first_gpu: int = 0) -> list[Placement]:
    return [Placement(cluster, plan, first_gpu + r * plan.replica_gpus) for r in range(plan.dp)]
