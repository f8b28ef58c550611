"""What readers work out once for each kind of request. All buffers together keep only so much."""

import threading
import weakref
from collections.abc import Hashable
from typing import Any

# A learner repeats one request. A shard gets it with a few dozen batch sizes.
MAX_BYTES = 16 << 20
# The Python objects of an entry, and those for each of its fields.
_ENTRY_BYTES, _FIELD_BYTES = 4096, 1024

# Large calls of different buffers run in threads.
_lock = threading.Lock()
_in_use: "weakref.WeakValueDictionary[int, Prepared]" = weakref.WeakValueDictionary()
_charged = 0


class Prepared(dict[Hashable, Any]):
    """One buffer's. It may be emptied at any moment, which costs one slower request."""

    def clear(self) -> None:
        """A sample that waits holds its query, whose shapers would keep the buffer's arrays."""
        for query in list(self.values()):
            query.shapers.clear()
        super().clear()

    def charge(self, fields: int, array_bytes: int = 0) -> None:
        """For what is about to be kept here, or in one of the entries."""
        global _charged
        size = _ENTRY_BYTES + _FIELD_BYTES * fields + array_bytes
        with _lock:
            if _charged + size > MAX_BYTES:
                for prepared in _in_use.values():
                    prepared.clear()
                _in_use.clear()
                _charged = 0
            _charged += size
            _in_use[id(self)] = self
