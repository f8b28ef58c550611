"""The questions to Ray itself."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ...protocol.errors import ReplayHubError, ServerUnavailableError, WaitTimeoutError
from ...protocol.interrupts import unless_interrupt
from .nodes import Node
from .shard import folders_in


def current_session() -> tuple[str, str] | None:
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


def live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]


def working_nodes() -> list[Node]:
    alive = live_nodes()
    # Having no CPUs is how a head node asks to be left alone.
    working = [node for node in alive if node["Resources"].get("CPU")] or alive
    return [
        Node(node["NodeID"], node["NodeManagerAddress"], int(node["Resources"].get("memory", 0)))
        for node in working
    ]


def find_folders(nodes: list[Node], data_dir: str, seconds: float) -> None:
    task = ray.remote(folders_in)
    calls = [
        task.options(num_cpus=0, scheduling_strategy=pinned(n)).remote(data_dir) for n in nodes
    ]
    answered = finished(calls, seconds)
    for node, call in zip(nodes, calls, strict=True):
        if call not in answered:
            raise WaitTimeoutError(
                f"{node} did not list {data_dir} within {seconds:g} s: "
                "look at it in `ray status`, or raise timeout"
            )
        with blaming(f"{node} cannot use {data_dir}"):
            node.folders = ray.get(call)


def pinned(node: Node) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node.id, soft=False)


def finished(calls: list[Any], seconds: float) -> set[Any]:
    if not calls:
        return set()
    timeout = None if seconds == math.inf else seconds
    return set(ray.wait(calls, num_returns=len(calls), timeout=timeout)[0])


@contextlib.contextmanager
def blaming(subject: str) -> Iterator[None]:
    """Ray's errors as ours, saying where they came from."""
    try:
        yield
    except unless_interrupt(RayError) as error:
        if isinstance(error, RayTaskError) and isinstance(error.cause, ReplayHubError):
            raise type(error.cause)(f"{subject}: {error.cause}") from None
        raise ServerUnavailableError(
            f"{subject}; its node must be alive, and have ReplayHub installed. Ray says: {error}"
        ) from error
