"""Where blobs are on disk, and what the core asks of the files that hold them."""

from typing import NamedTuple, Protocol

from replayhub.protocol.data.dtypes import NDArrayAny

from .kernels import Ints, distinct

# An address is a file's number, which is at least 1, and then so many bits for an offset in it.
OFFSET_BITS = 36


class UsesFiles(Protocol):
    def file_numbers(self) -> set[int]: ...


class ValueFiles(Protocol):
    def keep(self, user: UsesFiles) -> None:
        """Remove none of its files for as long as it exists."""

    def write(self, data: NDArrayAny, sizes: Ints) -> "Extents": ...

    def read(self, extents: "Extents", sizes: NDArrayAny, starts: Ints, out: NDArrayAny) -> None:
        """Raises StorageError rather than give other bytes than were written."""


class Extents:
    """Each blob's address and checksum. The address 0 is for a blob that is not on disk."""

    def __init__(self, addresses: Ints, checksums: Ints, files: ValueFiles | None = None) -> None:
        """Their files are kept for as long as this object exists, unless `files` is left out."""
        self.addresses, self.checksums, self.files = addresses, checksums, files
        if files is not None:
            files.keep(self)

    def file_numbers(self) -> set[int]:
        return set(distinct(self.addresses >> OFFSET_BITS).tolist()) - {0}


class Moves(NamedTuple):
    """Blobs of one file that were copied to new addresses. `old` ascends."""

    old: Ints
    new: Ints
