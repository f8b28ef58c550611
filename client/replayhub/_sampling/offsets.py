"""The option `offsets`, from what a user passes to what a request holds."""

from collections.abc import Mapping
from typing import Any

from ..protocol.data.tree import Path
from ..protocol.errors import InvalidRequestError, show
from ..protocol.limits import MAX_OFFSET_NAMES, MAX_OFFSETS, MAX_STEPS, check_count


def check_offsets(value: object, option: str) -> list[tuple[str | Path, list[int]]]:
    if not isinstance(value, Mapping) or not all(isinstance(n, str | tuple) and n for n in value):
        raise InvalidRequestError(
            f"{option} is {show(value)}, but must be a dict from the names of fields to their "
            'offsets, as in {"obs": [-1, 0], "action": range(16)}'
        )
    if len(value) > MAX_OFFSET_NAMES:
        raise InvalidRequestError(
            f"{option} has {len(value):,} names, but the limit is {MAX_OFFSET_NAMES}: "
            "name groups of fields instead"
        )
    return [(name, _steps(steps, f"{option}[{show(name)}]")) for name, steps in value.items()]


def _steps(given: Any, what: str) -> list[int]:
    is_array = getattr(given, "ndim", None) == 1 and hasattr(given, "tolist")
    if not (is_array or isinstance(given, list | tuple | range)):
        hint = "; for a field in a group, use a dotted name" if isinstance(given, Mapping) else ""
        raise InvalidRequestError(
            f"{what} is {show(given)}, but must be a list, range or 1-D array of integers{hint}"
        )
    # Cut first, since a range may be longer than memory could hold.
    first = given[: MAX_OFFSETS + 1]
    steps: list[Any] = first.tolist() if is_array else list(first)
    if not 1 <= len(steps) <= MAX_OFFSETS:
        raise InvalidRequestError(
            f"{what} is {show(given)}, but must have from 1 to {MAX_OFFSETS:,} offsets"
        )
    each = f"an offset in {what}"
    return [check_count(step, each, -MAX_STEPS, MAX_STEPS) for step in steps]
