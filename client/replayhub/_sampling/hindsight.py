"""Hindsight relabelling. The server picks the goals; the user's functions run here."""

import numbers
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, get_args

import numpy as np

from ..protocol import messages
from ..protocol.data.arrays import unpack_owned
from ..protocol.data.dtypes import NDArrayAny, cast
from ..protocol.data.tree import Path, label, unflatten
from ..protocol.data.values import to_array
from ..protocol.errors import InvalidRequestError, SchemaError, counted, show

GoalFunction = Callable[[Any, Any, Any], Any]


@dataclass(frozen=True)
class Hindsight:
    """Hindsight experience replay, for the `hindsight` option of `sample` and `batches`.

    In a share of the rows, it replaces the `desired_goal` with a goal that the same episode
    achieved, and computes the reward again. The stored items do not change. Their `obs` and
    `next_obs` must be dicts with a `desired_goal`, and `next_obs` must also have an
    `achieved_goal`.

    Args:
        compute_reward: A function `(achieved, desired, info)` that returns one reward for each row.
            It runs in your process, and gets all of the relabelled rows at once, as arrays. `info`
            is the items' `info` field, or `{}` if they have none.
        compute_terminated: A function that is called in the same way, and returns whether each row
            terminates. The end flags and `batch.discounts` then follow it. By default, they stay as
            stored.
        strategy: Which step of the episode supplies the new goal. Defaults to `"future"`.

            - `"future"`: the row's own step, or a later one.
            - `"final"`: the last step, or in an unfinished episode the newest so far.
            - `"episode"`: any step.
        ratio: The chance that a row is relabelled, from 0 to 1. Defaults to `0.8`.

    Raises:
        InvalidRequestError: A function is not callable, or `strategy` or `ratio` is not allowed.
    """

    compute_reward: GoalFunction
    _: KW_ONLY
    compute_terminated: GoalFunction | None = None
    strategy: messages.Strategy = "future"
    ratio: float = 0.8

    def __post_init__(self) -> None:
        if not callable(self.compute_reward) or not callable(self.compute_terminated or print):
            raise InvalidRequestError(
                "compute_reward and compute_terminated must be functions (achieved, desired, info)"
            )
        if self.strategy not in get_args(messages.Strategy):
            raise InvalidRequestError(
                f"strategy is {show(self.strategy)}, but must be 'future', 'final' or 'episode'"
            )
        if not isinstance(self.ratio, numbers.Real) or not 0 <= float(self.ratio) <= 1:
            raise InvalidRequestError(f"ratio is {show(self.ratio)}, but must be from 0 to 1")


def _rows(column: Any, rows: NDArrayAny) -> Any:
    return [column[row] for row in rows] if isinstance(column, list) else column[rows]


def relabel(
    hindsight: Hindsight,
    goals: messages.Goals,
    items: dict[Path, Any],
    discounts: NDArrayAny | None,
    gamma: float | None,
) -> None:
    rows = unpack_owned(goals.rows)
    if not len(rows):
        return

    def put(path: Path, values: NDArrayAny, source: str) -> None:
        converted, lost = cast(values, items[path].dtype)
        if lost is not None:
            raise SchemaError(
                f"{source} gives {lost}, but {label(path)} is {converted.dtype} and cannot hold it"
            )
        items[path][rows] = converted.reshape(len(rows), *items[path].shape[1:])

    def compute(function: GoalFunction, name: str) -> NDArrayAny:
        info = unflatten({path: _rows(a, rows) for path, a in items.items() if path[0] == "info"})
        achieved, desired = items["next_obs", "achieved_goal"], items["next_obs", "desired_goal"]
        result = function(achieved[rows], desired[rows], info.get("info", {}))
        values = to_array(result, f"the result of {name}")
        if values.shape not in ((len(rows),), (len(rows), 1)):
            raise InvalidRequestError(
                f"{name} returned the shape {values.shape} for {counted(len(rows), 'row')}, "
                "but must work on whole arrays and return one value per row"
            )
        return values.reshape(-1)

    def flag(path: Path | None) -> Any:
        return np.False_ if path is None else items[path][rows].reshape(-1) != 0

    for side in ("obs", "next_obs"):
        put((side, "desired_goal"), unpack_owned(goals.goals), "achieved_goal")
    put(goals.reward, compute(hindsight.compute_reward, "compute_reward"), "compute_reward")
    if hindsight.compute_terminated is None or goals.terminated is None:
        return
    terminated = compute(hindsight.compute_terminated, "compute_terminated") != 0
    if goals.done is not None:
        other_end = flag(goals.truncated) | (flag(goals.done) & ~flag(goals.terminated))
        put(goals.done, terminated | other_end, "compute_terminated")
    put(goals.terminated, terminated, "compute_terminated")
    if discounts is not None:
        discounts[rows] = np.where(terminated, 0, gamma or 0)
