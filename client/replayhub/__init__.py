"""ReplayHub: a replay buffer that many processes share.

The names exported here are the public interface. Everything else may change.
"""

import importlib
from typing import TYPE_CHECKING

from . import _pickled_names as _pickled_names
from ._batch.batch import Batch, concat
from ._buffer import Buffer
from ._client import Client
from ._local import local
from ._results import BufferInfo, Published, Snapshot, UpdateResult
from ._sampling.batches import Batches
from ._sampling.hindsight import Hindsight
from ._sampling.schedules import linear
from ._version import __version__
from ._writing.writer import Writer
from .protocol.data.fields import Field
from .protocol.errors import (
    AuthError,
    BufferNotFoundError,
    ConflictError,
    InvalidRequestError,
    MemoryLimitError,
    ReplayHubError,
    SchemaError,
    ServerUnavailableError,
    StorageError,
    WaitTimeoutError,
)

__all__ = [
    "AuthError",
    "Batch",
    "Batches",
    "Buffer",
    "BufferInfo",
    "BufferNotFoundError",
    "Client",
    "ConflictError",
    "Field",
    "Hindsight",
    "InvalidRequestError",
    "MemoryLimitError",
    "Published",
    "ReplayHubError",
    "SchemaError",
    "ServerUnavailableError",
    "Snapshot",
    "StorageError",
    "UpdateResult",
    "WaitTimeoutError",
    "Writer",
    "__version__",
    "concat",
    "linear",
    "local",
]

# Tracebacks and pickles then name the public home, which outlasts any private one.
for _name in __all__:
    if callable(globals()[_name]):
        globals()[_name].__module__ = __name__

if TYPE_CHECKING:
    from . import datasets as datasets
else:

    def __getattr__(name):
        # On first use, so that actors and the command line do not pay for it.
        if name == "datasets":
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
