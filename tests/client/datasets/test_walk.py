"""The route that lists a buffer for an export."""

import pytest

from harness import steps
from replayhub.protocol import commands, messages
from replayhub.protocol.data.arrays import unpack_owned


def page(buffer, **request):
    reply = buffer._backend.call(commands.WALK, messages.Walk(**request))
    return unpack_owned(reply.ids).tolist(), unpack_owned(reply.marks).tolist(), reply


@pytest.mark.parametrize("limit", [1, 2, 3, 100])
def test_pages_of_any_size_list_each_stretch_whole_and_leave_out_later_items(make, limit):
    buffer = make()
    with buffer.writer() as one, buffer.writer() as other:
        for writer, part in [
            (one, steps(0, 2)),
            (other, steps(10, 12)),
            (one, steps(2, 3, "terminated")),
            (one, steps(20, 24)),
            (other, steps(12, 13)),
        ]:
            writer.extend(part)
            writer.flush()
        buffer.extend(steps(30, 32))
        buffer.delete(buffer.ids()[6:7])

        ids, marks, first = page(buffer, limit=limit)
        other.extend(steps(13, 20))
        other.flush()
    while len(ids) < first.size:
        more, marked, reply = page(buffer, limit=limit, last=ids[-1], newest=first.newest)
        assert 0 < len(more) <= limit
        assert reply.size == first.size
        ids, marks = ids + more, marks + marked

    assert buffer.get(ids)["x"].tolist() == [0, 1, 2, 10, 11, 12, 20, 22, 23, 30, 31]
    assert marks == [1, 0, 8, 1, 0, 0, 1, 2, 0, 4, 4]


def test_an_empty_buffer_has_an_empty_page(make):
    ids, marks, reply = page(make())
    assert (ids, marks, reply.size) == ([], [], 0)
