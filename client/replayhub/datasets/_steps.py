"""What passes between the formats and a buffer."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..protocol.data.dtypes import NDArrayAny
from ..protocol.data.fields import Field
from ..protocol.data.tree import Path
from ..protocol.marks import OPENS, Marks


@dataclass(frozen=True, kw_only=True)
class Summary:
    """What `load` imported, or what `save` exported.

    Attributes:
        format: The format that was read or written: "flat", "npz", "episodes", "minari",
            "lerobot" or "zarr".
        steps: The number of steps that were imported or exported.
        episodes: The number of episodes, including incomplete ones. It is 0 if the items belong
            to no episode.
        dropped: The number of the file's rows that `load` left out because they have no next
            observation. It is 0 for `save`.
        skipped: The names of the file's entries that `load` skipped. It is empty for `save`.
        reasons: For each name in `skipped`, why it was skipped.
        layout: Whose conventions `load` found the file to follow, such as "Dreamer". It is "plain"
            if the format says all, and empty for `save`.
        alignment: How `load` read the rows: "leaving", "arriving" or "stored". It is empty for
            `save`.
        nbytes: The bytes that the imported values take in a buffer without `frames`. It is 0 for
            `save`.
    """

    format: str
    steps: int
    episodes: int
    dropped: int = 0
    skipped: list[str] = field(default_factory=list)
    # Not compared, so that a Summary made from the attributes above equals the one returned.
    reasons: dict[str, str] = field(default_factory=dict, compare=False)
    layout: str = field(default="", compare=False)
    alignment: str = field(default="", compare=False)
    nbytes: int = field(default=0, compare=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # An earlier release's pickle lacks the later attributes.
        vars(self).update(vars(Summary(format="", steps=0, episodes=0)), **state)


class Chunk(NamedTuple):
    """One or more consecutive rows. `columns` may also have a `missing_key` for a late field."""

    columns: dict[Path, NDArrayAny]
    marks: Marks

    def rows(self, chosen: slice | NDArrayAny) -> "Chunk":
        return Chunk({path: a[chosen] for path, a in self.columns.items()}, self.marks[chosen])

    def split(self, opening: NDArrayAny | None = None) -> Iterator["Chunk"]:
        """Cut before each row of a mask; by default, where a stretch of an episode opens."""
        opening = self.marks & OPENS if opening is None else opening
        edges = [0, *(np.flatnonzero(opening[1:]) + 1).tolist(), len(self.marks)]
        return map(self.rows, map(slice, edges, edges[1:]))


@dataclass(frozen=True)
class Steps:
    """The contents of a file or of a buffer."""

    fields: dict[Path, Field]
    # Those that an import drops are counted too.
    rows: int
    chunks: Callable[[], Iterator[Chunk]]
    # The buffer's `roles`, `frames` and groups. None for a file that ReplayHub did not write.
    options: dict[str, Any] | None
    # For each entry that is left out, a few words that say why.
    skipped: dict[str, str] = field(default_factory=dict)
    # Whose conventions the file follows, if the format alone does not say.
    layout: str = ""
    alignment: str = "leaving"
    # To be logged. `chunks` may add some.
    warnings: list[str] = field(default_factory=list)
    # For the check, so that videos are decoded only once: the chunks with blank frames.
    undecoded: Callable[[], Iterator[Chunk]] | None = None
