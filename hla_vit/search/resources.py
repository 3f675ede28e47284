"""What each trial is given, and how many trials fit on the cluster at once."""

from dataclasses import dataclass

from hla_vit.errors import UserError

_CORES_OF_A_CPU_TRIAL = 4


@dataclass(frozen=True)
class Resources:
    """What the user asked for. None leaves the choice to `allocate`."""

    address: str | None = None
    gpus: float | None = None
    cpus: int | None = None
    ranks: int | None = None

    def __post_init__(self) -> None:
        if self.gpus is None:
            return
        if not self.gpus >= 0 or (self.gpus > 1 and self.gpus % 1 != 0):
            raise UserError("--gpus-per-trial must be 0, a fraction below 1, or a whole number.")
        if self.gpus and self.ranks not in (None, max(1, self.gpus)):
            raise UserError("A GPU trial has one rank for each of its GPUs. Drop --ranks-per-trial.")


@dataclass(frozen=True)
class Allocation:
    gpus: float
    cpus: int
    ranks: int
    concurrent_trials: int


def allocate(asked: Resources, nodes: list[dict[str, float]]) -> Allocation:
    """`nodes` has Ray's counts of each node's CPUs and GPUs."""
    sizes = [(node.get("CPU", 0), node.get("GPU", 0)) for node in nodes]
    most_cpus, most_gpus = (int(max(counts)) for counts in zip(*sizes, strict=True))
    gpus = min(most_gpus, asked.ranks or 1) if asked.gpus is None else asked.gpus
    if gpus:
        ranks = asked.ranks or int(max(1, gpus))
        cpus = asked.cpus or ranks
        concurrent = sum(int(min(node_cpus / cpus, node_gpus / gpus)) for node_cpus, node_gpus in sizes)
    else:
        ranks = asked.ranks or 1
        cpus = asked.cpus or max(ranks, min(most_cpus, _CORES_OF_A_CPU_TRIAL))
        concurrent = sum(int(node_cpus / cpus) for node_cpus, _ in sizes)
    if not concurrent or cpus < ranks or (gpus and ranks > max(1, gpus)):
        raise UserError(
            f"A trial of {ranks} ranks would get {gpus:g} GPUs and {cpus} CPUs, and the largest node has "
            f"{most_gpus} and {most_cpus}. Change --gpus-per-trial, --cpus-per-trial or --ranks-per-trial."
        )
    return Allocation(gpus, cpus, ranks, concurrent)
