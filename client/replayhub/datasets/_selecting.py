"""`episodes=`: which of a file's episodes arrive."""

import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ..protocol.errors import InvalidRequestError, show
from ..protocol.interrupts import unless_interrupt

# Numbers, the name of a split, or None for all.
Wanted = frozenset[int] | str | None
# For each split, a function that gives the names of its episodes.
Splits = Mapping[str, Callable[[], Iterable[str]]]


def wanted_episodes(episodes: Any) -> Wanted:
    if episodes is None or isinstance(episodes, str):
        return episodes
    try:
        given = [] if isinstance(episodes, bytes | Mapping) else list(episodes)
        numbers = frozenset(map(operator.index, given))
    except unless_interrupt(TypeError):
        numbers = frozenset()
    if not numbers or min(numbers) < 0 or any(isinstance(n, bool) for n in given):
        raise InvalidRequestError(
            f"episodes is {show(episodes)}, but must be a list of one or more episode numbers, "
            "or the name of a split"
        )
    return numbers


def natural(name: str) -> list[Any]:
    """A sort key that puts 2 before 10."""
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"([0-9]+)", name))]


def numbers_of(names: Sequence[str]) -> Sequence[int]:
    """Each name's last number, if that is its own and all share the others. Or their positions."""
    found = [list(map(int, re.findall("[0-9]+", name))) for name in names]
    numbers = [own[-1] for own in found if own and own[:-1] == found[0][:-1]]
    is_clear = len(set(numbers)) == len(names) and (len(names) != 1 or len(found[0]) == 1)
    return numbers if is_clear else range(len(names))


def positions(wanted: frozenset[int] | str, numbers: Sequence[int]) -> list[int]:
    """Where the wanted episodes are among those of a file that has no splits."""
    if isinstance(wanted, str):
        raise InvalidRequestError(
            f"episodes is {show(wanted)}, but it has no splits: give episode numbers instead"
        )
    found = [place for place, number in enumerate(numbers) if number in wanted]
    if absent := wanted - {numbers[place] for place in found}:
        has = "it has no episodes"
        if numbers:
            has = f"its {len(numbers):,} are numbered from {min(numbers)} to {max(numbers)}"
        raise InvalidRequestError(f"there is no episode {min(absent)}: {has}")
    return found


def selected(
    wanted: Wanted,
    names: Sequence[str],
    splits: Splits | None = None,
    numbers: Sequence[int] | None = None,
) -> list[str]:
    """The wanted names, in the file's order."""
    if wanted is None:
        return list(names)
    if not (isinstance(wanted, str) and splits):
        places = positions(wanted, numbers_of(names) if numbers is None else numbers)
        return [names[place] for place in places]
    if wanted not in splits:
        raise InvalidRequestError(f"there is no split {show(wanted)}: it has {show(list(splits))}")
    members = set(splits[wanted]())
    if absent := members.difference(names):
        raise InvalidRequestError(
            f"split {show(wanted)} lists {show(min(absent))}, but there is no such episode"
        )
    return [name for name in names if name in members]
