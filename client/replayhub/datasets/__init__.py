"""Import recorded data into a buffer with `load`, and export a buffer to a file with `save`.

| Format | Layout |
|---|---|
| `"flat"` | An HDF5 file with one array for each column, as in D4RL and d3rlpy |
| `"npz"` | A file from `numpy.savez`, with one array for each column |
| `"episodes"` | An HDF5 file with one group for each episode |
| `"minari"` | A Minari data set, which is a folder |

`"npz"` works with the base install. The other formats need `pip install '.[datasets]'`, and
reading Minari's Arrow or Parquet form also needs `pip install pyarrow`.
"""

from dataclasses import dataclass, field

__all__ = ["Summary", "load", "save"]


# Pickles name this module as the class's home, and `inspect.getsource` looks for it there.
@dataclass(frozen=True, kw_only=True)
class Summary:
    """What `load` imported, or what `save` exported.

    Attributes:
        format: The format that was read or written: "flat", "npz", "episodes" or "minari".
        steps: The number of steps that were imported or exported.
        episodes: The number of episodes, including incomplete ones. It is 0 if the items belong
            to no episode.
        dropped: The number of the file's rows that `load` left out because they have no next
            observation. It is 0 for `save`.
        skipped: The names of the file's entries that `load` skipped as metadata. It is empty
            for `save`.
    """

    format: str
    steps: int
    episodes: int
    dropped: int = 0
    skipped: list[str] = field(default_factory=list)


# These modules import `Summary`, so they come after it.
from ._exporting import save  # noqa: E402
from ._importing import load  # noqa: E402

load.__module__ = save.__module__ = __name__
