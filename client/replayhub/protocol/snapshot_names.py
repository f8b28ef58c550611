"""The names of snapshots: those that users give, and those that servers and shards make."""

import re

from .errors import InvalidRequestError, show

# With each byte written as %XX, the name of its file stays under 255 bytes.
MAX_NAME_BYTES = 64
# Of each shard's newest snapshot, where those were not taken together.
NEWEST = "newest"
_MADE = re.compile(rf"\d+-\d{{8}}T\d{{6}}Z-.*|manual-[0-9a-f]{{8}}|{NEWEST}")


def check_snapshot_name(name: object) -> str:
    if not (
        isinstance(name, str)
        and name.isprintable()
        and name == name.strip()
        and 0 < len(name.encode()) <= MAX_NAME_BYTES
    ):
        raise InvalidRequestError(
            f"snapshot name {show(name)} is not allowed: use printable text of 1 to "
            f"{MAX_NAME_BYTES} bytes, with no space at either end"
        )
    if _MADE.fullmatch(name):
        raise InvalidRequestError(
            f"snapshot name {show(name)} is not allowed: ReplayHub gives such names itself"
        )
    return name


def set_name(file: str) -> str | None:
    """What the files of snapshots that shards took together have in common, from a file's name."""
    parts = file.partition("=")[0].split("-")
    return "-".join(parts[2:]) if len(parts) == 4 else None
