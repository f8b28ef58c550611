"""What passes between the formats and a buffer."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..protocol.data.dtypes import NDArrayAny
from ..protocol.data.fields import Field
from ..protocol.data.tree import Path
from ..protocol.marks import OPENS, Marks


class Chunk(NamedTuple):
    """One or more consecutive rows."""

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
    # The buffer's `roles` and `frames`. None for a file that ReplayHub did not write.
    options: dict[str, Any] | None
    skipped: list[str] = field(default_factory=list)
