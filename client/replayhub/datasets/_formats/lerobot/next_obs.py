"""A set has no next observations. They double the images, so they are derived only on request."""

from dataclasses import replace

import numpy as np

from ....protocol.data.dtypes import NDArrayAny
from ..._columns import Column, Take
from ..._names import Choice


def is_asked_for(choice: Choice) -> bool:
    """By `fields`, or else by the buffer's schema."""
    for name in choice.keep if choice.names is None else choice.names:
        path = name.replace("/", ".").split(".") if isinstance(name, str) else name
        if "next_obs" in path[:1]:
            return True
    return False


def with_final_observation(table: dict[str, Column]) -> dict[str, Column]:
    """Gives the observations one row more than the rest, as next_obs needs.

    An episode that is done repeats its last one, which no target uses. Any other loses a step.
    """
    rows = next(iter(table.values())).rows or 0
    states = [key for key in table if key.split("/")[0] == "observation"]
    if "done" in table and table["done"].open()(rows)[-1].all():
        return table | {key: _repeating_last(table[key], rows) for key in states}
    if rows == 1:
        return {}
    return {key: c if key in states else replace(c, rows=rows - 1) for key, c in table.items()}


def _repeating_last(column: Column, rows: int) -> Column:
    def start() -> Take:
        take, left, last = column.open(), rows, np.empty(0)

        def padded(count: int) -> NDArrayAny:
            nonlocal left, last
            real = take(min(count, left))
            left -= len(real)
            last = real[-1:] if len(real) else last
            return real if len(real) == count else np.concatenate([real, last])

        return padded

    return replace(column, rows=rows + 1, open=start)
