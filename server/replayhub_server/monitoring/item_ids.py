"""Reads an id as people paste it, and says why a buffer does not have it."""

import re

from replayhub.protocol.errors import InvalidRequestError, ReplayHubError, show, with_status
from replayhub.protocol.limits import SERIAL_BITS
from replayhub.protocol.members import Member, id_prefix

from ..core.buffer import Buffer

MAX_CHARACTERS = 200
# As in `np.int64(5)` and `tensor([5], device='cuda:0')`.
_CALL = re.compile(r"[A-Za-z][\w.]*\((.*?)(?:,\s*\w+=.*)?\)")
_WHOLE = re.compile(r"[0-9]+|[0-9]{1,3}(?:[,_\s][0-9]{3})+")
_FLOAT = re.compile(r"[0-9]+\.[0-9]*|[0-9.]+[eE]\+?[0-9]+")
_SEVERAL = re.compile(r"[0-9]+(?:[,\s]+[0-9]+)+")


def parse(pasted: str) -> int:
    if len(pasted) > MAX_CHARACTERS:
        raise InvalidRequestError(f"{show(pasted)} is too long for an id: give one whole number")
    text = pasted.strip("[],; \t\r\n").strip()
    text = (call[1] if (call := _CALL.fullmatch(text)) else text).strip("[]()'\", \t\n")
    if _WHOLE.fullmatch(text) and 0 < (item_id := int(re.sub(r"\D", "", text))) < 2**63:
        return item_id
    if _FLOAT.fullmatch(text):
        reason = "it is a float, which may have lost digits; keep ids as int64"
    elif _SEVERAL.fullmatch(text):
        reason = "it has several numbers; give one id at a time"
    else:
        reason = "an id is a whole number from 1 to 2**63 - 1, as in batch.ids"
    raise InvalidRequestError(f"the text {show(pasted)} is not an id: {reason}")


def not_found(item_id: int, buffer: Buffer, shards: list[Member]) -> ReplayHubError:
    """`shards` says where each is now, and is empty for a buffer that has none."""
    absent = f"item {item_id} is not in buffer {buffer.name!r}"
    # All buffers of a server draw on one series of ids, so an id cannot tell which of these holds.
    message = f"{absent}: it has been removed, or it was never there"
    if item_id < 2**32:
        message = f"{absent}: ids are far longer, so this one may have been narrowed to 32 bits"
    elif shard := buffer.config.shard:
        home = shards[(prefix := item_id >> SERIAL_BITS) % len(shards)]
        current = id_prefix(home.number, home.generation, len(shards))
        if prefix < current:
            message = f"{absent}: its id is from before shard {home.number} was replaced"
        elif prefix == current and home.number != shard.number:
            message = (
                f"item {item_id} is not on this shard: its id belongs to shard {home.number}, "
                f"so open {home.url} and look it up there"
            )
    return with_status(404, InvalidRequestError(message))
