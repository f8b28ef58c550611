"""ReplayHub: a replay buffer that many processes share.

Connect to a server with `Client`, or start a private one with `local`. `Client.create_buffer`
returns a `Buffer`. Actors store steps through `Buffer.writer`, and learners read them through
`Buffer.batches`. `AsyncClient` has the same calls as coroutines.

The names exported here are the public interface. Everything else may change.
"""

import importlib
from types import FunctionType
from typing import TYPE_CHECKING

from . import _pickled_names
from ._batch.batch import Batch, concat
from ._buffer import Buffer
from ._client import Client
from ._local import local
from ._mixing.batches import MixedBatches
from ._mixing.mixture import Mixture, mix
from ._results import BufferInfo, Drop, Published, Replacement, Snapshot, UpdateResult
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
    "AsyncBatch",
    "AsyncBatches",
    "AsyncBuffer",
    "AsyncClient",
    "AsyncWriter",
    "AuthError",
    "Batch",
    "Batches",
    "Buffer",
    "BufferInfo",
    "BufferNotFoundError",
    "Client",
    "ConflictError",
    "Drop",
    "Field",
    "Hindsight",
    "InvalidRequestError",
    "MemoryLimitError",
    "MixedBatches",
    "Mixture",
    "Published",
    "Replacement",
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
    "mix",
]

# Pickles of objects and functions then name no private module. Those of errors, and of classes
# themselves, do: when one of those modules moves, `_pickled_names` must keep its old name.
for _name in __all__:
    _value = globals().get(_name)
    if isinstance(_value, FunctionType):
        _value.__module__ = __name__
    elif isinstance(_value, type) and not issubclass(_value, Exception):
        _pickled_names.pickle_by_name(_value)

if TYPE_CHECKING:
    from . import datasets as datasets
    from ._async.batches import AsyncBatches
    from ._async.buffer import AsyncBuffer
    from ._async.client import AsyncClient
    from ._async.leases import AsyncBatch
    from ._async.writer import AsyncWriter
else:
    _ASYNC_MODULES = {
        "AsyncBatch": "leases",
        "AsyncBatches": "batches",
        "AsyncBuffer": "buffer",
        "AsyncClient": "client",
        "AsyncWriter": "writer",
    }

    def __dir__():
        return [*globals(), *_ASYNC_MODULES]

    def __getattr__(name):
        # On first use, so that actors and the command line do not pay for them.
        if name == "datasets":
            return importlib.import_module(f"{__name__}.{name}")
        if name in _ASYNC_MODULES:
            # This one first, since it names the classes for pickles.
            importlib.import_module(f"{__name__}._async.client")
            module = importlib.import_module(f"{__name__}._async.{_ASYNC_MODULES[name]}")
            return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
