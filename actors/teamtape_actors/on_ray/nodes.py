"""The cluster's nodes: which can run our actors, how many replicas they are worth, and where each goes."""

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from teamtape.schema.errors import ClusterError, logger

# A replica is a team actor and several member actors, each of which can keep a core busy.
_CPUS_PER_REPLICA = 8
_MOST_REPLICAS = 16
_PROBE_SECONDS = 20
_ROUNDING = 1e-6
OWN_PLACEMENT = {"scheduling_strategy", "label_selector", "placement_group"}
"""With one of these Ray options, the user chooses the node."""


@cache
def version() -> str:
    try:
        return metadata.version("teamtape")
    except metadata.PackageNotFoundError:
        return "unknown"


@dataclass(eq=False)
class Node:
    id: str
    address: str
    free: dict[str, float]
    """Its resources, less those that our own actors hold for as long as they live."""
    cpus: float
    problem: str | None = None
    actors: Counter[str] = field(default_factory=Counter)

    def room_for(self, demand: Mapping[str, float]) -> int:
        return min(int(self.free.get(name, 0) / amount + _ROUNDING) for name, amount in demand.items())

    def hold(self, demand: Mapping[str, float]) -> None:
        self.free |= {name: self.free.get(name, 0) - amount for name, amount in demand.items()}


def demand_of(options: Mapping[str, Any]) -> dict[str, float]:
    """Ray's actor options as amounts of resources."""
    amounts = {"CPU": options.get("num_cpus"), "GPU": options.get("num_gpus"), "memory": options.get("memory")}
    amounts |= options.get("resources") or {}
    if kind := options.get("accelerator_type"):
        amounts[f"accelerator_type:{kind}"] = 0.001
    return {name: amount for name, amount in amounts.items() if amount}


def preferably_on(node_id: str, unless_full: bool) -> NodeAffinitySchedulingStrategy:
    """So that an actor starts again elsewhere if its node dies, or with `unless_full`, if others have filled it."""
    try:
        return NodeAffinitySchedulingStrategy(node_id, soft=True, _spill_on_unavailable=unless_full)
    except TypeError:  # Ray has no public word for it. Without it, the actor waits for room on that node.
        return NodeAffinitySchedulingStrategy(node_id, soft=True)


class Nodes:
    def __init__(self, probe: bool) -> None:
        """Without `probe`, every node is taken to have this process's packages."""
        self._probe = probe
        self._nodes: dict[str, Node] = {}

    async def survey(self) -> None:
        """Forget nodes that have gone, and look at those that are new."""
        alive = {each["NodeID"]: each for each in await asyncio.to_thread(ray.nodes) if each["Alive"]}
        new = [
            Node(name, each["NodeManagerAddress"], dict(each["Resources"]), each["Resources"].get("CPU", 0))
            for name, each in alive.items()
            if name not in self._nodes
        ]
        if self._probe:
            await asyncio.gather(*map(_examine, new))
        self._nodes = {node.id: node for node in [*self._nodes.values(), *new] if node.id in alive}

    def replicas(self) -> int:
        return min(_MOST_REPLICAS, sum(max(1, int(node.cpus) // _CPUS_PER_REPLICA) for node in self._workers()))

    def _workers(self) -> list[Node]:
        """A head node is given no CPUs to keep work off it."""
        everywhere = list(self._nodes.values())
        return _usable([node for node in everywhere if node.cpus] or everywhere)

    def check(self, node_id: str) -> None:
        _usable([node for node in self._nodes.values() if node.id == node_id])

    def choose(self, group: str, demand: Mapping[str, float]) -> Node | None:
        """The node with the fewest of this group's replicas, or None if no node has the resources."""
        fitting = [node for node in self._nodes.values() if node.room_for(demand) > 0] if demand else self._workers()
        if not fitting:
            return None
        # Without a demand, each group takes the nodes in the same order.
        node = min(
            _usable(fitting),
            key=lambda node: (node.actors[group] / max(1, node.cpus), bool(demand) and node.actors.total()),
        )
        node.actors[group] += 1
        node.hold(demand)
        return node

    def check_room(self, name: str, demand: Mapping[str, float], replicas: int) -> None:
        fitting = [node for node in self._nodes.values() if node.room_for(demand) > 0]
        if sum(node.room_for(demand) for node in _usable(fitting)) >= replicas:
            return
        most = {each: max((node.free.get(each, 0) for node in self._nodes.values()), default=0) for each in demand}
        each_of = f" for each of {replicas} replicas" if replicas > 1 else ""
        raise ClusterError(
            f"{name} asks for {_listed(demand)}{each_of}, which this cluster cannot give: the most that a node has, "
            f"beyond what other members hold, is {_listed(most)}. Lower its ray_options or add a node. "
            "If an autoscaler will add one, use connect(wait_for_nodes=True)."
        )


def _listed(amounts: Mapping[str, float]) -> str:
    return ", ".join(f"{name}={amount:g}" for name, amount in amounts.items())


def _usable(nodes: list[Node]) -> list[Node]:
    usable = [node for node in nodes if node.problem is None]
    if nodes and not usable:
        raise ClusterError(nodes[0].problem)
    return usable


async def _examine(node: Node) -> None:
    there = NodeAffinitySchedulingStrategy(node.id, soft=False)
    # A node that is slow to answer gets the benefit of the doubt: each actor checks again as it starts.
    with suppress(RayError, TimeoutError):
        async with asyncio.timeout(_PROBE_SECONDS):
            found, error = await _probe().options(scheduling_strategy=there).remote()
        node.problem = problem_of(node.address, version(), found, error)
    if node.problem:
        logger.warning("%s No actors are placed there.", node.problem)


def problem_of(address: str, wanted: str, found: str, error: str = "") -> str | None:
    advice = f"Install teamtape=={wanted} on every node."
    if error:
        return f"The node {address} cannot import teamtape ({error}). {advice}"
    if found != wanted and "unknown" not in (found, wanted):
        return f"The node {address} has teamtape {found}, and the driver has {wanted}. {advice}"
    return None


@cache
def _probe() -> Any:
    # Nested, so that it travels by value, and runs where this package is missing.
    def probe() -> tuple[str, str]:
        from importlib import import_module, metadata

        try:
            import_module("teamtape_actors.on_ray.process")
            return metadata.version("teamtape"), ""
        except metadata.PackageNotFoundError:
            return "unknown", ""
        except ImportError as error:
            return "", str(error)

    remote: Callable[..., Any] = ray.remote
    return remote(num_cpus=0, max_retries=0)(probe)
