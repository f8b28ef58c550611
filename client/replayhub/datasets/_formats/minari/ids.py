"""Gives an exported Minari set its id. Minari lists a set only if its id is its place."""

import itertools
import json
import logging
import os
import pathlib
import re

from .export import METADATA

log = logging.getLogger("replayhub")

# A namespace, if there is one, has at least two characters.
_ID = re.compile(r"([-\w][-\w/]*[-\w]/)?[-\w]+-v\d+")
_NAMESPACE_FILE = "namespace_metadata.json"


def register(draft: pathlib.Path, destination: pathlib.Path) -> None:
    place = _place(destination)
    if place is not None and _ID.fullmatch(place.as_posix()):
        dataset_id = place.as_posix()
        for folder in _absolute(destination).parents[: len(place.parts) - 1]:
            if not (folder / _NAMESPACE_FILE).exists():
                (folder / _NAMESPACE_FILE).write_text("{}")
    else:
        name = re.sub(r"[^-\w]", "_", draft.name)
        dataset_id = name if _ID.fullmatch(name) else f"{name}-v0"
        if place is not None:
            log.warning(
                "%r lies in Minari's folder, but is not a Minari id, so list_local_datasets() "
                "cannot list it: choose a name such as 'name-v0' or 'team/name-v0'",
                place.as_posix(),
            )
    path = draft / "data" / METADATA
    path.write_text(json.dumps({"dataset_id": dataset_id} | json.loads(path.read_bytes())), "utf-8")


def _place(destination: pathlib.Path) -> pathlib.Path | None:
    """The path from the root of the Minari database that `destination` lies in, if any."""
    root = os.environ.get("MINARI_DATASETS_PATH", os.path.expanduser("~/.minari/datasets"))
    path, real_root = _absolute(destination), os.path.realpath(root)
    for folder in path.parents:
        if os.path.realpath(folder) == real_root:
            return path.relative_to(folder)
    # Another database is known by the namespaces that Minari has made in it.
    marked = [*itertools.takewhile(lambda up: (up / _NAMESPACE_FILE).exists(), path.parents)]
    return path.relative_to(marked[-1].parent) if marked else None


def _absolute(path: pathlib.Path) -> pathlib.Path:
    """Links stay, since Minari follows them and names a set by the way that it came."""
    return pathlib.Path(os.path.abspath(path))
