"""Forces what was written onto the drive, so that it outlives a power cut."""

import errno
import os
import sys
from pathlib import Path

# What macOS answers for a file system without F_FULLFSYNC, such as SMB or WebDAV.
_UNSUPPORTED = (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL)


def sync_descriptor(descriptor: int) -> None:
    if sys.platform == "darwin":
        import fcntl

        # There, `fsync` leaves the data in the drive's cache.
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
    os.fsync(descriptor)


def sync_path(path: Path) -> None:
    """For a folder, that makes its renames and new files durable."""
    # Windows can neither open a folder, nor sync what was opened for reading.
    windows = sys.platform == "win32"
    if windows and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if windows else os.O_RDONLY)
    try:
        sync_descriptor(descriptor)
    finally:
        os.close(descriptor)
