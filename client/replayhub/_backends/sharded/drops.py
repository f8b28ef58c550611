"""The shards' logs of drops, as one log whose numbers rise.

A shard numbers its drops by its clock, in microseconds, and says how far that has got. No shard can
make a drop below the least of those times any more, so up to there the merged log is final.
"""

from operator import attrgetter

from msgspec.structs import replace

from ...protocol.commands import Command
from ...protocol.rollouts import Drops, ListDrops
from .state.shard_map import ShardMap

# How long to wait for the slowest clock to reach the newest drop.
_LONGEST_WAIT = 1.0


def merge(shard_map: ShardMap, command: Command[ListDrops, Drops], request: ListDrops) -> Drops:
    count = len(shard_map.shards)
    # The whole buffer's number is `own * count + shard`, so no two are equal.
    asked = {
        shard: ListDrops(max((request.after - shard.number) // count, 0))
        for shard in shard_map.shards
    }
    replies = shard_map.ask(command, asked, every=True)
    newest = max((own.drops[-1].number for own in replies.values() if own.drops), default=0)
    if (behind := newest - min(own.now for own in replies.values())) > 0:
        shard_map.servers[0].context.waiting.sleep(min(behind / 1e6, _LONGEST_WAIT))
        replies = shard_map.ask(command, asked, every=True)
    final = min(own.now for own in replies.values())
    drops = [
        replace(drop, number=drop.number * count + shard.number)
        for shard, own in replies.items()
        for drop in own.drops
        if drop.number <= final
    ]
    return Drops(sorted(drops, key=attrgetter("number")))
