"""Shares and parts, against brute force and against plain greedy rules."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from replayhub_server.core.rollouts.shares import cut_into_parts, share_out

LENGTHS = st.one_of(st.integers(0, 6), st.integers(0, 100), st.integers(0, 2**40))
quick = settings(max_examples=100, deadline=None, derandomize=True, database=None)


@st.composite
def tables(draw, ranks, rows):
    shape = draw(ranks), draw(rows)
    size = shape[0] * shape[1]
    return np.array(draw(st.lists(LENGTHS, min_size=size, max_size=size)), np.int64).reshape(shape)


def sums_of_every_way(lengths, each):
    if not lengths:
        yield []
        return
    for others in itertools.combinations(range(1, len(lengths)), each - 1):
        first = lengths[0] + sum(lengths[i] for i in others)
        rest = [length for i, length in enumerate(lengths) if i and i not in others]
        yield from ([first, *sums] for sums in sums_of_every_way(rest, each))


def greedy_sums(lengths, world_size):
    shares = [[] for _ in range(world_size)]
    for length in sorted(lengths, reverse=True):
        with_room = (share for share in shares if len(share) * world_size < len(lengths))
        min(with_room, key=sum).append(length)
    return [sum(share) for share in shares]


def first_fit_count(lengths, max_tokens):
    parts = []
    for length in sorted(lengths, reverse=True):
        with_room = [part for part in parts if sum(part) + length <= max_tokens]
        if with_room:
            with_room[0].append(length)
        else:
            parts.append([length])
    return len(parts)


def checked_sums(lengths, world_size):
    shares = share_out(lengths, world_size)
    assert (shares.shape, shares.dtype) == ((world_size, len(lengths) // world_size), np.int64)
    assert np.array_equal(np.sort(shares, axis=None), np.arange(len(lengths)))
    assert (np.diff(shares) > 0).all()
    return lengths[shares].sum(axis=1)


def checked_parts(lengths, max_tokens, rank):
    rows, sizes = cut_into_parts(lengths, max_tokens, rank)
    assert np.array_equal(np.sort(rows), np.arange(lengths.shape[1]))
    assert sizes.min() > 0
    assert sizes.sum() == len(rows)
    parts = np.split(lengths[rank, rows], np.cumsum(sizes)[:-1])
    assert all(len(part) == 1 or int(part.sum()) <= max_tokens for part in parts)
    return parts


@pytest.mark.parametrize(
    ("count", "world_size"),
    [(1, 1), (5, 1), (5, 5), (4, 2), (6, 2), (8, 4), (9, 3), (12, 3), (12, 4), (12, 6), (16, 2)],
)
def test_few_groups_are_shared_out_in_the_best_way(count, world_size):
    random = np.random.default_rng(count)
    for top in (4, 100, 10_000):
        lengths = random.integers(0, top, count)
        ways = sums_of_every_way(lengths.tolist(), count // world_size)
        best = min((max(sums) - min(sums), max(sums)) for sums in ways)
        sums = checked_sums(lengths, world_size)
        assert (np.ptp(sums), sums.max()) == best


@quick
@given(tables(st.integers(3, 9), st.integers(5, 9)))
def test_shares_are_at_least_as_even_as_greedy_ones(table):
    sums, greedy = checked_sums(table.ravel(), len(table)), greedy_sums(table.ravel(), len(table))
    assert min(greedy) <= sums.min() <= sums.max() <= max(greedy)


@pytest.mark.parametrize(
    ("count", "world_size", "tolerance"),
    [(64, 2, 1e-4), (64, 8, 3e-3), (512, 64, 2e-3), (4096, 8, 1e-6), (200_000, 100, 1e-6)],
)
def test_many_groups_of_rollouts_come_out_nearly_equal(count, world_size, tolerance):
    lengths = np.random.default_rng(0).integers(8 * 256, 8 * 4096, count)
    sums = checked_sums(lengths, world_size)
    assert np.ptp(sums) <= tolerance * sums.mean()


def test_a_very_long_group_gets_the_shortest_beside_it():
    lengths = np.arange(40)
    lengths[20] = 10_000
    assert [0, 1, 2, 3, 4, 5, 6, 7, 8, 20] in share_out(lengths, 4).tolist()


@quick
@given(tables(st.integers(1, 4), st.integers(1, 14)), st.integers(1, 150) | st.just(2**64))
def test_every_rank_gets_as_many_parts_as_the_fullest_needs(lengths, max_tokens):
    needed = max(first_fit_count(row, max_tokens) for row in lengths.tolist())
    for rank in range(len(lengths)):
        assert len(checked_parts(lengths, max_tokens, rank)) == needed


def test_parts_keep_a_tight_limit():
    random = np.random.default_rng(0)
    for _ in range(150):
        lengths = random.integers(15, 60, (3, 40))
        assert len({len(checked_parts(lengths, 100, rank)) for rank in range(3)}) == 1


def test_parts_are_evenly_filled():
    lengths = np.array([[5, 5, 4, 4, 3, 3, 3], [1, 1, 1, 1, 1, 1, 3]])
    assert [part.sum() for part in checked_parts(lengths, 12, 0)] == [9, 9, 9]
    assert [part.sum() for part in checked_parts(lengths, 12, 1)] == [3, 3, 3]


def test_an_empty_row_does_not_join_one_past_the_limit():
    parts = checked_parts(np.array([[0, 9, 0, 9]]), 8, 0)
    assert [part.tolist() for part in parts] == [[9], [9], [0, 0]]
