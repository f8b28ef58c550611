"""What samplers and eviction rules have in common."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, TypeVar

# "windows" are the draws that choose among runs of steps: `sequence_length` and `sample_episodes`.
# "multi_step" draws read several steps each: `n_step` or windows above 1, offsets, episodes
# and hindsight.
Feature = Literal["shards", "max_bytes", "max_times_sampled", "windows", "multi_step", "groups"]


class Rule:
    # What it cannot work with, and why, as a clause for the error message.
    unsupported: ClassVar[Mapping[Feature, str]] = {}

    @classmethod
    def why_unsupported(cls, feature: Feature) -> str | None:
        """Subclasses add what follows from their other properties."""
        return cls.unsupported.get(feature)


_Class = TypeVar("_Class", bound=type)


def register(table: dict[str, Any], name: str) -> Callable[[_Class], _Class]:
    def add(rule: _Class) -> _Class:
        table[name] = rule
        return rule

    return add
