"""Import recorded data into a buffer with `load`, and export a buffer to a file with `save`.

| Format | Layout |
|---|---|
| `"flat"` | An HDF5 file with one array for each column, as in D4RL and d3rlpy |
| `"npz"` | A file from `numpy.savez`, with one array for each column |
| `"episodes"` | An HDF5 file with one group for each episode |
| `"minari"` | A Minari data set, which is a folder |
| `"lerobot"` | A LeRobot data set, with its videos. It can only be imported. |
| `"zarr"` | A Zarr buffer, as in diffusion policy. It can only be imported. |

`"npz"` works with the base install. `"lerobot"` and `"zarr"` each need the extra of their name.
The other formats need `pip install '.[datasets]'`, and
reading Minari's Arrow or Parquet form also needs `pip install pyarrow`.
"""

import copyreg

from ._exporting import save
from ._importing import load
from ._steps import Summary

__all__ = ["Summary", "load", "save"]

load.__module__ = save.__module__ = __name__


def _blank_summary() -> Summary:
    """Pickles name this function, so it must stay. Unpickling then fills in the attributes."""
    return object.__new__(Summary)


# Pickles then outlast the private modules. Setting the class's `__module__` would hide it from
# `inspect.getsource`, and `pickle_by_name` would need this package imported before unpickling.
copyreg.pickle(Summary, lambda summary: (_blank_summary, (), vars(summary)))
