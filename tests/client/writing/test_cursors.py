import numpy as np

from replayhub._cursors import StreamCursors
from replayhub.protocol import messages
from replayhub.protocol.data.arrays import pack, unpack_owned

SHARD_2 = 2 << 53


def cursors(previous, steps, returns):
    columns = np.array(previous, np.int64), np.array(steps, np.int64), np.array(returns, float)
    return StreamCursors(messages.Cursors(*map(pack, columns)))


def rows(of):
    columns = of.message.previous, of.message.steps, of.message.returns
    return list(zip(*(unpack_owned(column).tolist() for column in columns), strict=True))


def test_a_cut_and_a_restart_unlink_only_their_streams_and_leave_the_original():
    before = cursors([5, 6, SHARD_2 + 7], [1, 2, 3], [0.5, 1.5, 2.5])
    after = before.cut([0]).restart(np.array([False, True, False]))
    assert rows(after) == [(0, -1, 0), (0, 0, 0), (SHARD_2 + 7, 3, 2.5)]
    assert after.in_episode.tolist() == [True, False, True]
    assert after.is_cut.tolist() == [True, False, False]
    assert after.id_prefixes.tolist() == [-1, -1, 2]
    assert rows(before)[:2] == [(5, 1, 0.5), (6, 2, 1.5)]


def test_cursors_move_between_streams_whole():
    known = StreamCursors.new(0).followed_by(cursors([5, 6], [1, 2], [0.5, 1.5]))
    assert rows(StreamCursors.new(3).put([2, 0], known)) == [(6, 2, 1.5), (0, 0, 0), (5, 1, 0.5)]
    assert rows(known.take([-1])) == [(6, 2, 1.5)]
