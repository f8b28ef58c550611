"""Works out the position of each new step in its stream.

The server keeps nothing per stream. Each reply hands the writer a cursor, which it sends back.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from replayhub.protocol import messages
from replayhub.protocol.data.arrays import Array, pack, unpack
from replayhub.protocol.data.dtypes import NDArrayAny
from replayhub.protocol.data.tree import Path
from replayhub.protocol.errors import InvalidRequestError
from replayhub.protocol.limits import MAX_STREAMS, RECENT_EPISODES, check_count

from ..change import ENDED, IN_STREAM, EpisodeSummary, StepPositions
from ..index.slots import Slots
from ..kernels import Floats, Ints, Mask, at, kernel, repeats
from .links import Links
from .roles import Roles

_MAX_NUMBER = 2**31 - 1


@dataclass(slots=True)
class CheckedStreams:
    """A store's `messages.Streams`, checked."""

    previous: Ints
    steps: Ints
    returns: Floats
    stream_of: Ints
    last: Mask
    end_previous: Mask
    keep_flags: bool = False
    # One whole episode.
    whole: bool = False

    @classmethod
    def read(cls, message: messages.Streams, rows: int) -> "CheckedStreams":
        cursors = message.cursors
        count = check_count(
            cursors.previous.data.nbytes // 8, "the number of streams", 1, MAX_STREAMS
        )
        streams = cls(
            _column(cursors.previous, "previous", "int64", count),
            _column(cursors.steps, "steps", "int64", count),
            _column(cursors.returns, "returns", "float64", count),
            _column(message.stream_of, "stream_of", "int64", rows),
            _column(message.last, "last", "bool", rows),
            _column(message.end_previous, "end_previous", "bool", count),
            message.keep_flags,
        )
        if rows and not 0 <= streams.stream_of.min() <= streams.stream_of.max() < count:
            raise InvalidRequestError(f"stream_of must hold numbers from 0 to {count - 1}")
        return streams

    @classmethod
    def one_episode(cls, rows: int) -> "CheckedStreams":
        zero, last = np.zeros(1, np.int64), np.arange(rows) == rows - 1
        stream_of = np.zeros(rows, np.int64)
        never = np.zeros(1, np.bool_)
        return cls(zero, zero, np.zeros(1), stream_of, last, never, keep_flags=True, whole=True)


def _column(packed: Array | None, name: str, dtype: str, length: int) -> NDArrayAny:
    if packed is None:
        return np.zeros(length, dtype)
    if (packed.dtype, packed.shape) != (dtype, (length,)):
        raise InvalidRequestError(f"{name} must be {dtype} of shape ({length},)")
    return np.array(unpack(packed, name))


def ends(rows: dict[Path, NDArrayAny], roles: Roles, count: int) -> Mask:
    """Which rows have a true end flag."""
    ended = np.zeros(count, np.bool_)
    for path in roles.flags:
        ended |= rows[path].reshape(count) != 0
    return ended


@kernel(
    "Tuple((i8[::1], i4[::1], f8[::1]))(i8[::1], i8[::1], f8[::1], i8[::1], b1[::1], f8[::1], i8)"
)
def _follow(
    previous: Ints,
    steps: Ints,
    returns: Floats,
    stream_of: Ints,
    ended: Mask,
    rewards: Floats,
    first_id: int,
) -> tuple[Ints, NDArrayAny, Floats]:
    """Moves the cursors on. Returns each row's previous id, number and return so far."""
    previous_ids = np.empty(len(stream_of), np.int64)
    numbers = np.zeros(len(stream_of), np.int32)
    totals = np.empty(len(stream_of), np.float64)
    for row in range(len(stream_of)):
        stream = at(stream_of[row])
        previous_ids[row], previous[stream] = previous[stream], first_id + row
        if 0 <= steps[stream] < _MAX_NUMBER:
            steps[stream] += 1
            numbers[row] = steps[stream]
        else:
            steps[stream] = -1
        returns[stream] += rewards[row]
        totals[row] = returns[stream]
        if ended[row]:
            steps[stream], returns[stream] = 0, 0.0
    return previous_ids, numbers, totals


class LinkedSteps(NamedTuple):
    positions: StepPositions
    # Stored steps at which an episode ends after all.
    ended: Ints | None
    # How many episodes ended, and the last few of them that were seen from their start.
    episodes: int
    finished: list[EpisodeSummary]
    cursors: messages.Cursors


def link(
    streams: CheckedStreams,
    rows: dict[Path, NDArrayAny],
    ids: tuple[int, int],
    roles: Roles,
    slots: Slots,
    links: Links,
) -> LinkedSteps:
    """`ids` is (first, count). Where the writer ended an episode, `rows` become truncated."""
    first_id, count = ids
    steps, returns = streams.steps.copy(), streams.returns.copy()
    previous_slots = slots.find(streams.previous)
    joins = (
        (previous_slots >= 0)
        & (links.flags[previous_slots] != 0)
        & (links.after[previous_slots] == 0)
        & repeats(previous_slots)[0]
    )
    over = links.flags[previous_slots] & ENDED != 0

    closing = streams.end_previous & (steps != 0)
    finished = _finished(returns[closing], steps[closing], roles)
    ended_before = previous_slots[closing & joins & ~over]
    steps[closing], returns[closing] = 0, 0.0
    # After a restore, the stored step may know nothing of the end that the writer saw.
    previous = streams.previous * (joins & ((steps == 0) == (over | closing)))

    flagged, last = ends(rows, roles, count), streams.last[:count]
    if not streams.keep_flags and roles.truncated is not None and (last & ~flagged).any():
        rows[roles.truncated] = column = rows[roles.truncated].copy()
        column[last & ~flagged] = 1
    ended = flagged | last
    rewards = np.zeros(count) if roles.reward is None else rows[roles.reward].reshape(count)
    with np.errstate(invalid="ignore"):
        rewards = rewards.astype(np.float64)
    previous_ids, numbers, totals = _follow(
        previous, steps, returns, streams.stream_of[:count], ended, rewards, first_id
    )
    flags = ended.view(np.uint8) * np.uint8(ENDED) | np.uint8(IN_STREAM)
    return LinkedSteps(
        StepPositions(previous_ids, numbers, flags),
        ended_before if len(ended_before) else None,
        int(np.count_nonzero(closing & (joins | (streams.steps > 0))) + np.count_nonzero(ended)),
        finished + _finished(totals[ended], numbers[ended], roles),
        messages.Cursors(pack(previous), pack(steps), pack(returns)),
    )


def _finished(returns: Floats, lengths: NDArrayAny, roles: Roles) -> list[EpisodeSummary]:
    pairs = zip(
        returns[-RECENT_EPISODES:].tolist(), lengths[-RECENT_EPISODES:].tolist(), strict=True
    )
    return [EpisodeSummary(total if roles.reward else None, n) for total, n in pairs if n > 0]
