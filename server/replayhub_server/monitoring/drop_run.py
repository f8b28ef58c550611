"""Finds a run in which nearly everything that arrives is dropped."""

from replayhub.protocol.problems import Problem

from ..core.buffer import Buffer
from ..core.change import Counters
from ..core.config import Config

# A verdict needs so many dropped groups, and so many dropped items.
_LEAST_GROUPS, _LEAST_ITEMS = 32, 256
# "Nearly all" is so many dropped items for each one that is used, or is ready to be.
_ODDS = 9


class DropRun:
    """Compares drops with the items that were used since its last verdict."""

    def __init__(self, *, new: bool) -> None:
        self.problem: Problem | None = None
        # The counters and the size when the count began. Otherwise it begins with the first check.
        self._before, self._held = Counters() if new else None, 0

    def _begin(self, buffer: Buffer) -> None:
        self._before, self._held = buffer.counters, buffer.size

    def check(self, buffer: Buffer) -> None:
        now, before = buffer.counters, self._before
        if before is None:
            self._begin(buffer)
            return
        group_size = buffer.config.group_size or 1
        least = max(_LEAST_GROUPS * group_size, _LEAST_ITEMS)
        dropped = now.dropped_items - before.dropped_items
        # A lease counts as sampled, even if it comes back and is dropped.
        by_lease = buffer.config.max_deliveries and buffer.config.delivery().traits.consumes
        used = now.consumed - before.consumed if by_lease else now.sampled - before.sampled
        # One rise of min_version may drop a whole backlog, which says nothing about what arrives.
        arrivals = dropped - self._held
        if _ODDS * used > max(dropped, least):
            self.problem = None
            self._begin(buffer)
        elif arrivals >= least and arrivals >= _ODDS * (used + _usable(buffer, group_size)):
            drops = {why: count - before.drops()[why] for why, count in now.drops().items()}
            self.problem = Problem(
                "mostly-dropped",
                f"buffer {buffer.name!r} drops nearly all that it gets: {dropped:,} items, while "
                f"{used:,} were used. {_advice(max(drops, key=drops.__getitem__), buffer.config)}"
                "; buffer.dropped() lists the drops",
            )
            self._begin(buffer)


def _usable(buffer: Buffer, group_size: int) -> int:
    info = buffer.rollout_info(versions=False)
    return info.ready_groups * group_size + info.leased_items + info.step_items if info else 0


def _advice(reason: str, config: Config) -> str:
    return {
        "stale": f"Most were older than min_version={config.min_version}: load new weights in the "
        "workers more often, check that they store the version that they use, or lower min_version",
        "timeout": f"Most groups were not ready within group_timeout={config.group_timeout}: check "
        f"that each key gets group_size={config.group_size} items and that every late field is "
        "filled, or raise group_timeout",
        "equal": f"Most groups had one value of {config.drop_if_equal!r} for all members: check "
        "the code that computes it, or use prompts that the model solves only sometimes",
        "undeliverable": f"Most came back max_deliveries={config.max_deliveries} times: look for "
        "an error in the process that takes them, and check that it calls ack()",
    }[reason]
