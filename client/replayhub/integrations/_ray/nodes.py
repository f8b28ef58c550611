"""Which Ray node each shard is pinned to, and with how much memory."""

import numbers
import re
from collections import Counter
from dataclasses import dataclass, field

from ...protocol.errors import (
    ConflictError,
    InvalidRequestError,
    MemoryLimitError,
    show,
    show_bytes,
)
from .shard import Folder

# The rest of a node's memory is for actors and learners.
_DEFAULT_SHARE = 0.5


@dataclass(eq=False)
class Node:
    id: str
    address: str
    memory: int
    folders: dict[str, Folder] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"node {self.address} ({self.id[:8]})"


def to_bytes(size: object) -> int:
    """Ray needs the number before any server could read the text."""
    count = 0
    if isinstance(size, str):
        if match := re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?))?b?", size.strip().lower()):
            power = " kmgt".index(match[2] or " ")
            count = int(float(match[1]) * (1024 if match[3] else 1000) ** power)
    elif isinstance(size, numbers.Real) and not isinstance(size, bool) and abs(float(size)) < 2**62:
        count = int(float(size))
    if count < 1:
        raise InvalidRequestError(
            f"max_memory is {show(size)}, but must be a number of bytes or a size such as '16GiB'"
        )
    return count


def check_folders(names: list[str], nodes: list[Node], data_dir: str) -> None:
    """Starting empty shards beside saved buffers would look like success."""
    found = {name for node in nodes for name in node.folders}
    used = {name for node in nodes for name, folder in node.folders.items() if folder.has_buffers}
    if others := sorted(used - set(names)):
        raise ConflictError(
            f"shards is {len(names)}, but {data_dir} holds buffers in {others[0]}, and a buffer's "
            f"shards are fixed: pass shards={others[0].rpartition('-')[2]}, or another data_dir"
        )
    if used and (missing := [name for name in names if name not in found]):
        raise ConflictError(
            f"{data_dir} holds buffers, but no node with CPUs has {' or '.join(missing)} there: "
            "add the node that has it, move it to one, or pass another data_dir"
        )
    for name in sorted(used):
        # On a shared disk all nodes see the same host. A copy that was launched has another.
        copies = {node.folders[name].host: node for node in _choices(name, nodes)}
        if len(copies) > 1:
            raise ConflictError(
                f"{' and '.join(map(str, copies.values()))} have different copies of {name} in "
                f"{data_dir}: remove the one that is out of date"
            )


def deal(names: list[str], nodes: list[Node], max_memory: int | None) -> tuple[list[Node], int]:
    """Each shard's node, and the memory of one. A node can be kept only by naming it to Ray."""
    homes: dict[str, Node] = {}
    load: Counter[Node] = Counter()
    choices = {name: _choices(name, nodes) for name in names}
    for name in sorted(names, key=lambda name: len(choices[name])):
        fitting = [n for n in choices[name] if (load[n] + 1) * (max_memory or 0) <= n.memory]
        if not fitting:
            roomiest = max(choices[name], key=lambda n: n.memory - load[n] * (max_memory or 0))
            raise MemoryLimitError(
                f"max_memory is {show_bytes(max_memory or 0)} for each shard, and {name} fits "
                f"nowhere: {roomiest} has {show_bytes(roomiest.memory)} in Ray, and "
                f"{load[roomiest]} of the shards already; lower max_memory, or add nodes"
            )
        homes[name] = min(fitting, key=lambda n: (not _had(n, name), load[n], -n.memory))
        load[homes[name]] += 1
    # Equal, because a buffer's capacity is divided evenly.
    share = int(_DEFAULT_SHARE * min(node.memory / count for node, count in load.items()))
    return [homes[name] for name in names], max_memory or share


def new_home(
    name: str, url: str, nodes: list[Node], load: Counter[str], memory: int
) -> Node | None:
    """For a shard whose node has died while it served at `url`. `load` is by node id.

    A node that sees its folder comes first. One with an older copy of it will not do.
    """
    fitting = [node for node in nodes if (load[node.id] + 1) * memory <= node.memory]
    if any(sees_folder(node, name, url) for node in nodes):
        fitting = [node for node in fitting if sees_folder(node, name, url)]
    else:
        fitting = [n for n in fitting if not (name in n.folders and n.folders[name].has_buffers)]
    return min(fitting, key=lambda node: (load[node.id], -node.memory), default=None)


def sees_folder(node: Node, name: str, url: str) -> bool:
    return name in node.folders and node.folders[name].url == url


def _choices(name: str, nodes: list[Node]) -> list[Node]:
    holders = [node for node in nodes if name in node.folders]
    return [node for node in holders if node.folders[name].has_buffers] or holders or nodes


def _had(node: Node, name: str) -> bool:
    """On shared storage every node sees the folder, but only this one keeps the shard's url."""
    return name in node.folders and node.folders[name].host == node.address
