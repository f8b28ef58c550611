"""Calls that work, but very likely do not do what was meant."""

from collections.abc import Iterable

from msgspec import Struct

STAND_ALONE = "stand-alone"
ENDLESS = "endless"


class Problem(Struct, frozen=True, omit_defaults=True):
    """A client warns once for each buffer and `cause`. The sentence also gives the cure."""

    cause: str
    sentence: str
    # How many items it concerns, if that adds up across shards.
    count: int = 0


Problems = tuple[Problem, ...]


def stand_alone(buffer: str, count: int) -> Problem:
    return Problem(
        STAND_ALONE,
        f"buffer {buffer!r} holds {count:,} stand-alone item{'s' * (count != 1)}, which n_step, "
        "offsets, hindsight and padded windows read as episodes of one step, and which other "
        "windows and whole episodes leave out; store steps with add_episode() or writer(), not "
        "with the buffer's add() or extend()",
        count,
    )


def merge(buffer: str, of_shards: Iterable[Iterable[Problem]]) -> Problems:
    """Several shards' problems as the whole buffer's, with one for each cause."""
    merged: dict[str, Problem] = {}
    for problems in of_shards:
        for problem in problems:
            if problem.cause == STAND_ALONE and STAND_ALONE in merged:
                merged[STAND_ALONE] = stand_alone(buffer, merged[STAND_ALONE].count + problem.count)
            merged.setdefault(problem.cause, problem)
    return tuple(merged.values())
