"""What the wrappers that record an environment have in common."""

import contextlib
import copy
import functools
import logging
from collections.abc import Iterable
from typing import Any, Literal, Self

import gymnasium as gym
from gymnasium.error import ResetNeeded

from .. import Field, Writer
from ..protocol.data.schema import Schema
from ._spaces import fields_of

log = logging.getLogger("replayhub")


def transition_fields(obs: gym.Space[Any], action: gym.Space[Any]) -> dict[str, Any]:
    fields = {
        "obs": fields_of(obs, ("obs",)),
        "action": fields_of(action, ("action",)),
        "reward": Field("float32"),
        "next_obs": fields_of(obs, ("next_obs",)),
        "terminated": Field("bool"),
        "truncated": Field("bool"),
    }
    return Schema.from_tree(fields).tree()


def reset_needed(what: str) -> ResetNeeded:
    return ResetNeeded(
        f"{what} has no episode under way: call reset() before the first step, after an end "
        "that nothing resets by itself, and after a step() or reset() that raised"
    )


def leave(writers: Iterable[Writer | None], env: Any, error: tuple[Any, ...]) -> Literal[False]:
    """Close the writers and then the environment, each even if another fails."""
    with contextlib.ExitStack() as stack:
        stack.callback(env.close)
        for writer in writers:
            if writer is not None:
                stack.callback(writer.__exit__, *error)
    return False


class Copyable:
    """A copy of an environment plays out steps that did not happen, so it gets no writer."""

    def __copy__(self) -> Self:
        # A shallow copy steps the same environment.
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"writer": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Unlike a deep copy, a pickle may have been meant to go on recording.
        _warn_unpickled(type(self).__name__)
        vars(self).update(state)


@functools.cache
def _warn_unpickled(name: str) -> None:
    log.warning(
        "a %s that was pickled stores nothing: to record in another process or after a "
        "checkpoint, pass the Buffer and wrap the environment there; copy.deepcopy gives a copy "
        "to plan with, without this warning",
        name,
    )
