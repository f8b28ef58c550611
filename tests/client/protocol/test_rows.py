"""Rows of different lengths, and the long lists of numbers that they often come as."""

import decimal

import numpy as np
import pytest
import torch

from replayhub import ReplayHubError, SchemaError
from replayhub.protocol.data import values

LENGTHS = [3, 0, 100, 64, 7, 1, 2, 5]


@pytest.mark.parametrize("row", [np.arange, torch.arange, lambda n: list(range(n))])
@pytest.mark.parametrize("per_item", [None, 2])
def test_good_rows_make_no_error_to_throw_away(row, per_item, monkeypatch):
    made = []
    monkeypatch.setattr(values, "show", made.append)
    monkeypatch.setattr(ReplayHubError, "__init__", lambda *error: made.append(error))
    rows = [row(n) for n in LENGTHS]
    given = [rows[n : n + per_item] for n in range(0, 8, per_item)] if per_item else rows
    column = values.to_value(given, "tokens").column
    assert [cell.tolist() for cell in column.cells()] == [list(range(n)) for n in LENGTHS]
    assert values.to_value([row(0), []], "tokens").column.shape == (2, 0)
    assert made == []


def test_rows_of_several_dtypes_keep_their_numbers():
    rows = [np.array([1], np.int8), np.array([2**63, 3], np.uint64), np.array([], np.float32)]
    column = values.to_value(rows, "x").column
    assert [cell.tolist() for cell in column.cells()] == [[1], [2**63, 3], []]


@pytest.mark.parametrize("first", [7, 0.25])
@pytest.mark.parametrize("last", [1, -(2**63), 0.1, True, float("nan"), np.float32(2), np.int8(3)])
def test_a_long_list_becomes_what_numpy_makes_of_it(first, last):
    numbers = [first] * 99 + [last]
    array, expected = values.to_array(numbers, "x"), np.array(numbers)
    assert (array.dtype, array.tobytes()) == (expected.dtype, expected.tobytes())


@pytest.mark.parametrize("first", [7, 0.25])
@pytest.mark.parametrize(
    "last", [2**64 + 1, "1", None, [1], np.ones(1), np.complex64(1j), decimal.Decimal("0.1")]
)
def test_a_long_list_is_refused_for_its_last_member(first, last):
    with pytest.raises(SchemaError):
        values.to_value([first] * 99 + [last], "x")
