"""A network namespace that has only loopback.

Reverb listens on every interface and Ray looks up outside addresses, so neither runs outside one.
"""

import socket
import struct
import subprocess
import sys

_ENTER = ["unshare", "--map-root-user", "--net", sys.executable, __file__]
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def isolated() -> bool:
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def require() -> None:
    if not isolated():
        raise RuntimeError("this needs a network namespace with only loopback: use run.py")


def prefix() -> list[str]:
    """What to put before a command to isolate it. Raises OSError where that cannot be done."""
    tried = subprocess.run([*_ENTER, "true"], capture_output=True, text=True)
    if tried.returncode:
        raise OSError(tried.stderr.strip().rpartition("\n")[2])
    return _ENTER


def _become(command: list[str]) -> None:
    import fcntl
    import os

    require()
    # A new namespace's loopback is down, and `ip` may not be installed.
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    os.execvpe(command[0], command, os.environ | {"RAY_USAGE_STATS_ENABLED": "0"})


if __name__ == "__main__":
    _become(sys.argv[1:])
