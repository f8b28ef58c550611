"""The memory budget. A buffer reserves its full size as soon as that is known."""

import contextlib
import ctypes
import platform
from pathlib import Path

import psutil

from replayhub.protocol.errors import MemoryLimitError, show_bytes, show_sizes

# The rest is for the interpreter, requests in flight and snapshots.
_DEFAULT_SHARE = 0.8
_INTERPRETER_BYTES = 256 << 20
# With less, a server with a tiny --max-memory would refuse ordinary calls.
_LEAST_ALLOWANCE = 32 << 20
_M_ARENA_MAX = -8


class MemoryBudget:
    def __init__(self, limit: int | None) -> None:
        self.limit = int(limit or _DEFAULT_SHARE * available_memory())
        self._reserved: dict[object, int] = {}

    @property
    def reserved(self) -> int:
        return sum(self._reserved.values())

    def check(self, owner: object, size: int, what: str, other_way: str = "") -> None:
        others = self.reserved - self._reserved.get(owner, 0)
        if others + size > self.limit:
            taken = f", and {show_bytes(others)} of that is reserved already" if others else ""
            needed, limit = show_sizes(size, self.limit)
            if others and (others + size - self.limit) * 100 < self.limit:
                taken += f", which leaves it {others + size - self.limit:,} bytes short"
            raise MemoryLimitError(
                f"{what} needs {needed}, but the server's limit is "
                f"{limit}{taken}: make it smaller, delete a buffer, "
                f"or raise --max-memory{other_way}"
            )

    def reserve(self, owner: object, size: int, what: str, other_way: str = "") -> int:
        """Replace what `owner` has reserved. Returns what that was."""
        self.check(owner, size, what, other_way)
        before, self._reserved[owner] = self._reserved.get(owner, 0), size
        return before

    def take_back(self, owner: object, before: int) -> None:
        """Undo a reservation."""
        self._reserved[owner] = before

    def release(self, owner: object) -> None:
        self._reserved.pop(owner, None)


def default_allowance(max_memory: int) -> int:
    """For work in flight: what `max_memory` leaves of the machine, and no more than itself."""
    machine = available_memory()
    spare = machine - max_memory
    # A limit beyond the machine's memory says nothing about what is left.
    left = max(spare - _INTERPRETER_BYTES, spare // 2) if spare > 0 else machine // 10
    return max(min(max_memory, left), _LEAST_ALLOWANCE)


def share_one_heap() -> None:
    """glibc would keep what each thread has freed, although only that thread could use it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def return_freed_memory() -> None:
    """By itself, glibc gives back only the end of its heap."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def available_memory(
    membership: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")
) -> int:
    """The machine's memory, or the least limit of the control groups that this process is in."""
    limits = [int(psutil.virtual_memory().total)]
    lines = membership.read_text().splitlines() if membership.exists() else []
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if not controllers:
            root, name = mount, "memory.max"
        elif "memory" in controllers.split(","):
            root, name = mount / "memory", "memory.limit_in_bytes"
        else:
            continue
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            # Inside a container the outer groups are missing; "max" means no limit.
            with contextlib.suppress(OSError, ValueError):
                limits.append(int((root / folder / name).read_text()))
    return min(limits)
