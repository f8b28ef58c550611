"""Casts against Python's exact arithmetic."""

import itertools
import math

import numpy as np
import pytest

from replayhub.protocol.data.dtypes import DTYPE_NAMES, cast, dtype_named

EDGES = [
    2**bits + step for bits in (0, 7, 8, 11, 15, 16, 24, 31, 32, 53, 63, 64) for step in (-1, 0, 1)
]
NUMBERS = [*EDGES, *(-n for n in EDGES), 0.5, 65504.0, 1e39, 1e-50, math.inf, math.nan]


def python_value(array):
    return (array.astype(np.float64) if "float" in array.dtype.name else array).item()


def array_of(number, name):
    try:
        with np.errstate(all="ignore"):
            return np.array(float(number) if "float" in name else number).astype(dtype_named(name))
    except OverflowError:
        return np.zeros((), dtype_named(name))


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(DTYPE_NAMES, 2)))
def test_a_cast_passes_exactly_when_the_rules_allow_it(source, target):
    for number in NUMBERS:
        given = array_of(number, source)
        result, lost = cast(given, dtype_named(target))
        before, after = python_value(given), python_value(result)
        if "float" in source and "float" in target:
            allowed = math.isfinite(after) or not math.isfinite(before)
        else:
            allowed = before == after
        assert (lost is None) == allowed, (before, after)
