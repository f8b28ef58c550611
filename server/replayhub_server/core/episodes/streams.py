"""Works out the position of each new step in its stream.

The server keeps nothing per stream. Each reply hands the writer a cursor, which it sends back.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from msgspec import Struct

from replayhub.protocol import messages
from replayhub.protocol.data.agents import agents_ended, by_agent
from replayhub.protocol.data.arrays import Array, unpack
from replayhub.protocol.data.dtypes import NDArrayAny
from replayhub.protocol.data.tree import Path
from replayhub.protocol.errors import InvalidRequestError
from replayhub.protocol.limits import MAX_STREAMS, RECENT_EPISODES, check_count

from ..change import ENDED, IN_STREAM, EpisodeSummary, StepPositions
from ..index.id_table import Cells, slot_of
from ..index.slots import Slots
from ..kernels import Floats, Ints, Mask, at, find_last, kernel
from .links import Flags, Links, Pointers
from .roles import Roles

_MAX_NUMBER = 2**31 - 1
_PREVIOUS, _STEPS, _RETURNS = range(3)
_NO_FLAGS, _NO_NUMBERS = np.empty(0, np.bool_), np.empty(0, np.int64)


class CheckedStreams(Struct):
    """A store's `messages.Streams`, checked."""

    # A row each for `previous`, `steps` and the bits of `returns`.
    cursors: Ints
    # Each of these is empty in place of all zeros.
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
        parts = (
            _data(cursors.previous, "previous", "int64", count),
            _data(cursors.steps, "steps", "int64", count),
            _data(cursors.returns, "returns", "float64", count),
        )
        table: Ints = np.ndarray((3, count), np.int64, b"".join(parts))
        streams = cls(table, _NO_NUMBERS, _NO_FLAGS, _NO_FLAGS, message.keep_flags)
        if message.stream_of is not None:
            streams.stream_of = numbers = _column(message.stream_of, "stream_of", "int64", rows)
            if rows and not 0 <= numbers.min() <= numbers.max() < count:
                raise InvalidRequestError(f"stream_of must hold numbers from 0 to {count - 1}")
        if message.last is not None:
            streams.last = _column(message.last, "last", "bool", rows)
        if message.end_previous is not None:
            streams.end_previous = _column(message.end_previous, "end_previous", "bool", count)
        return streams

    @classmethod
    def one_episode(cls, rows: int) -> "CheckedStreams":
        cursors, last = np.zeros((3, 1), np.int64), np.arange(rows) == rows - 1
        return cls(cursors, _NO_NUMBERS, last, _NO_FLAGS, keep_flags=True, whole=True)


def _data(packed: Array, name: str, dtype: str, length: int) -> memoryview:
    """For a dtype of 8 bytes, whose values need no check."""
    if packed.dtype != dtype or packed.shape != (length,) or packed.data.nbytes != 8 * length:
        _column(packed, name, dtype, length)
    return packed.data


def _column(packed: Array, name: str, dtype: str, length: int) -> NDArrayAny:
    if packed.dtype != dtype or packed.shape != (length,):
        raise InvalidRequestError(f"{name} must be {dtype} of shape ({length},)")
    return unpack(packed, name).copy()


def ends(rows: dict[Path, NDArrayAny], roles: Roles, count: int, *, whole: bool = False) -> Mask:
    """Which rows end an episode by their flags, as a new array.

    A `whole` episode may go on after all of its agents have ended, as one that is padded does.
    """
    flags = roles.shared_flags if whole else roles.flags
    if not flags:
        return np.zeros(count, np.bool_)
    if roles.agent_flags:
        return np.asarray(agents_ended(rows[path] for path in flags).all(axis=1))
    ended = rows[flags[0]].astype(np.bool_).ravel()
    for path in flags[1:]:
        ended |= rows[path].ravel().astype(np.bool_)
    return ended


def truncated_agents(flags: Mapping[Path, NDArrayAny], truncated: Path) -> NDArrayAny:
    """The agents' `truncated` at steps where the writer ends the episode for those that go on."""
    column = flags[truncated].copy()
    column[~agents_ended(flags.values()).reshape(column.shape)] = 1
    return column


@kernel("void(i8[:, ::1], b1[::1], i4[::1], i8[::1], u1[::1], i4[::1], i8[::1])")
def _resume(
    cursors: Ints,
    closing: Mask,
    cells: Cells,
    ids: Ints,
    flags: Flags,
    after: Pointers,
    open_ends: Ints,
) -> None:
    """Forgets each cursor's step where its stream cannot go on from there.

    `open_ends` gets that step's slot if it is the end of a stream, and otherwise -1.
    """
    last = np.empty(len(open_ends), np.int64)
    find_last(cursors[_PREVIOUS], last)
    for stream in range(len(open_ends)):
        slot = open_ends[stream] = slot_of(cells, ids, cursors[_PREVIOUS, stream])
        if slot < 0 or not flags[slot] or after[slot] or last[stream] != stream:
            cursors[_PREVIOUS, stream], open_ends[stream] = 0, -1
        elif len(closing) and closing[stream]:
            continue
        # After a restore, the stored step may know nothing of the end that the writer saw.
        elif (cursors[_STEPS, stream] == 0) != bool(flags[slot] & ENDED):
            cursors[_PREVIOUS, stream] = 0


@kernel("i8(i8[:, ::1], i8[::1], b1[::1], f8[::1], i8, i8[::1], i4[::1], u1[::1])")
def _follow(
    cursors: Ints,
    stream_of: Ints,
    ended: Mask,
    rewards: Floats,
    first_id: int,
    previous_ids: Ints,
    numbers: NDArrayAny,
    flags: Flags,
) -> int:
    """Moves the cursors on, turns `rewards` into each row's return so far, and fills the rest.

    Returns how many rows end an episode.
    """
    previous, steps, episodes = cursors[_PREVIOUS], cursors[_STEPS], 0
    returns = cursors[_RETURNS].view(np.float64)
    for row in range(len(ended)):
        stream = at(stream_of[row] if len(stream_of) else 0)
        previous_ids[row], previous[stream] = previous[stream], first_id + row
        steps[stream] = steps[stream] + 1 if 0 <= steps[stream] < _MAX_NUMBER else -1
        numbers[row], flags[row] = max(steps[stream], 0), IN_STREAM
        returns[stream] += rewards[row]
        rewards[row] = returns[stream]
        if ended[row]:
            steps[stream], returns[stream], flags[row] = 0, 0.0, IN_STREAM | ENDED
            episodes += 1
    return episodes


class LinkedSteps(Struct):
    positions: StepPositions
    # Stored steps at which an episode ends after all.
    ended: Ints | None
    # How many episodes ended, and the last few of them that were seen from their start.
    episodes: int
    finished: Sequence[EpisodeSummary]
    unlisted_faulty: int
    cursors: messages.Cursors


@np.errstate(invalid="ignore", over="ignore")
def _rewards(rows: dict[Path, NDArrayAny], roles: Roles, count: int) -> Floats:
    """An episode's return is that of all its agents together."""
    if roles.reward is None:
        return np.zeros(count)
    rewards = rows[roles.reward].astype(np.float64)
    return by_agent(rewards, 1).sum(axis=1) if roles.reward_axis else rewards.ravel()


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
    cursors, closing = streams.cursors.copy(), streams.end_previous
    if len(closing):
        closing = closing & (cursors[_STEPS] != 0)
    open_ends = np.empty(cursors.shape[1], np.int64)
    _resume(cursors, closing, *slots.table.arrays, links.flags, links.after, open_ends)

    finished, faulty, ended_before, closed = list[EpisodeSummary](), 0, None, 0
    if len(closing):
        steps, returns = cursors[_STEPS], cursors[_RETURNS].view(np.float64)
        finished, faulty = _finished(returns[closing], steps[closing], roles)
        closed = int(np.count_nonzero(closing & ((open_ends >= 0) | (steps > 0))))
        ending = open_ends[closing & (open_ends >= 0)]
        ending = ending[links.flags[ending] & ENDED == 0]
        ended_before = ending if len(ending) else None
        steps[closing], returns[closing] = 0, 0.0

    ended = ends(rows, roles, count, whole=streams.whole)
    if len(streams.last):
        unflagged = streams.last[:count] & ~ended
        if not streams.keep_flags and roles.truncated is not None and unflagged.any():
            rows[roles.truncated] = column = rows[roles.truncated].copy()
            if roles.truncated in roles.agent_flags:
                flags = {path: rows[path][unflagged] for path in roles.flags}
                column[unflagged] = truncated_agents(flags, roles.truncated)
            else:
                column[unflagged] = 1
        ended |= unflagged
    totals = _rewards(rows, roles, count)
    numbers = np.empty(count, np.int32)
    positions = StepPositions(np.empty(count, np.int64), numbers, np.empty(count, np.uint8))
    episodes = _follow(cursors, streams.stream_of, ended, totals, first_id, *positions)
    if episodes:
        listed, unlisted = _finished(totals[ended], numbers[ended], roles)
        finished, faulty = finished + listed, faulty + unlisted
    return LinkedSteps(
        positions, ended_before, closed + episodes, finished, faulty, _packed(cursors)
    )


def _packed(cursors: Ints) -> messages.Cursors:
    data, shape = memoryview(cursors.tobytes()), cursors.shape[1:]
    size = 8 * shape[0]
    return messages.Cursors(
        Array("int64", shape, data[:size]),
        Array("int64", shape, data[size:-size]),
        Array("float64", shape, data[-size:]),
    )


def _finished(
    returns: Floats, lengths: NDArrayAny, roles: Roles
) -> tuple[list[EpisodeSummary], int]:
    """The last few, and how many of the others have a return that is NaN or infinite."""
    pairs = zip(
        returns[-RECENT_EPISODES:].tolist(), lengths[-RECENT_EPISODES:].tolist(), strict=True
    )
    listed = [EpisodeSummary(total if roles.reward else None, n) for total, n in pairs if n > 0]
    if len(returns) <= RECENT_EPISODES:
        return listed, 0
    faulty = ~np.isfinite(returns) & (lengths > 0)
    return listed, int(np.count_nonzero(faulty[:-RECENT_EPISODES]))
