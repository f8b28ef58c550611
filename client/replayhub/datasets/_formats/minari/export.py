"""Writes a Minari set. It keeps each observation once, so steps must follow on from each other."""

import json
import pathlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from ....protocol.data.dtypes import NDArrayAny
from ....protocol.data.fields import Field, is_variable
from ....protocol.data.schema import Schema
from ....protocol.data.tree import Path, dotted, label, unflatten
from ....protocol.errors import SchemaError
from ....protocol.marks import END
from ..._columns import differing_rows, missing_key, plain_dtype
from ..._manifest import ExportManifest, arrays_of, name_in_file
from ..._names import DONE, REWARD, TERMINATED, TRUNCATED, ends, following, is_number
from ..._steps import Steps
from ..groups import EpisodePart, pieces
from ..hdf5 import files as hdf5
from ..hdf5.episodes import group_for

MAIN_FILE, METADATA = "main_data.hdf5", "metadata.json"
CONTENTS = ("data", f"data/{MAIN_FILE}", f"data/{METADATA}")
# Minari opens only sets of a release that it knows, so this is the oldest with this layout.
_MINARI_VERSION = "0.5.0"
# 0.5.3 decodes every image as JPEG. This one heeds "jpeg_encoding", and 0.5.3 refuses it by name.
_VERSION_FOR_IMAGES = "0.5.4"
_TEXT = Field("str")
_INSTEAD = "use the format 'episodes'"
_PER_STEP = {REWARD: "rewards", TERMINATED: "terminations", TRUNCATED: "truncations"}
_GROUPS: dict[str | int, str] = {"obs": "observations", "action": "actions"}


def write(path: pathlib.Path, steps: Steps) -> None:
    writer, totals = _MinariWriter(steps), {"total_episodes": 0, "total_steps": steps.rows}
    (path / "data").mkdir(parents=True)
    with hdf5.new_file(path / "data" / MAIN_FILE, writer.manifest) as file:
        for piece in pieces(steps, "minari"):
            writer.add(group_for(file, f"episode_{piece.number}", piece), piece)
            totals["total_episodes"] += piece.first
    has_images = any(_is_image(field) for key, field in steps.fields.items() if key[0] in _GROUPS)
    metadata = {
        "minari_version": _VERSION_FOR_IMAGES if has_images else _MINARI_VERSION,
        "data_format": "hdf5",
        "jpeg_encoding": False,
        **totals,
        "dataset_size": round((path / "data" / MAIN_FILE).stat().st_size / 1e6, 1),
        "observation_space": writer.space("obs"),
        "action_space": writer.space("action"),
    }
    (path / "data" / METADATA).write_text(json.dumps(metadata), "utf-8")


def _is_image(field: Field) -> bool:
    """Whether Minari takes the space that `_box` gives it for an image."""
    wide = all((length or 0) >= 32 for length in field.shape[:2])
    return field.dtype == "uint8" and len(field.shape) in (2, 3) and wide


def _states(fields: Mapping[Path, Field], key: str) -> list[Path]:
    """The fields under `key`, if those under next_<key> are the same and Minari can hold them."""
    now = {following(path): field for path, field in fields.items() if path[0] == key}
    after = {path: field for path, field in fields.items() if path[0] == f"next_{key}"}
    usable = now == after and all(map(_has_space, now.values()))
    return [path for path in fields if path[0] == key] if usable else []


def _has_space(field: Field) -> bool:
    return field == _TEXT or not is_variable(field)


def _per_step(steps: Steps) -> dict[Path, str]:
    """The fields that are Minari's rewards and flags. The buffer's `roles` may name others."""
    roles, schema = (steps.options or {}).get("roles") or {}, Schema(steps.fields)
    named = {}
    for usual, array in _PER_STEP.items():
        if name := roles.get(usual[0]):
            named[schema.select([name if isinstance(name, str) else tuple(name)])[0]] = array
    return {path: name for path, name in _PER_STEP.items() if name not in named.values()} | named


def _check(fields: Mapping[Path, Field], per_step: Mapping[Path, str]) -> None:
    reward = next((path for path, name in per_step.items() if name == "rewards"), REWARD)
    for key in ("obs", "action", reward[0], "next_obs"):
        if not any(path[0] == key for path in fields):
            raise SchemaError(f"a Minari set needs the field {key!r}, which is missing: {_INSTEAD}")
    for path, field in fields.items():
        if path[0] in _GROUPS and not _has_space(field):
            raise SchemaError(
                f"{label(path)} is {field}, which Minari has no space for: {_INSTEAD}"
            )
        if path[:1] in per_step and (path[1:] or not is_number(field)):
            raise SchemaError(f"{label(path[:1])} is not one number for each step: {_INSTEAD}")
    if not _states(fields, "obs"):
        raise SchemaError(f"'obs' and 'next_obs' differ in their fields or dtypes: {_INSTEAD}")


class _MinariWriter:
    def __init__(self, steps: Steps) -> None:
        self._fields = fields = steps.fields
        per_step = _per_step(steps)
        _check(fields, per_step)
        self._states = _states(fields, "obs") + _states(fields, "infos")
        self._names: dict[Path, str] = {}
        for path in fields:
            if path in self._states or path[0] == "action":
                self._names[path] = name_in_file(path, _GROUPS)
            elif path not in map(following, self._states):
                # Minari passes over what it does not know.
                self._names[path] = per_step.get(path) or f"extras/{name_in_file(path)}"
        # Minari's arrays that no field fills, or whose field it keeps elsewhere, as in `infos`.
        supplied = [name for name in _PER_STEP.values() if name not in self._names.values()]
        self._per_step = {path: name for path, name in per_step.items() if path in fields}
        self._letters: dict[Path, set[str]] = {
            path: set()
            for path, name in self._names.items()
            if fields[path] == _TEXT and not name.startswith("extras/")
        }
        self._longest = dict.fromkeys(self._letters, 1)
        self._compressed = hdf5.framed(steps, self._names)
        self._newest: dict[Path, NDArrayAny] = {}
        self._written = 0
        self.manifest = ExportManifest.of(steps, self._names, masks=False)
        self.manifest.supplied = supplied

    def add(self, group: Any, piece: EpisodePart) -> None:
        columns, count = dict(piece.chunk.columns), len(piece.chunk.marks)
        for path, field in self._fields.items():
            if field.late and columns.pop(missing_key(path)).any():
                raise SchemaError(
                    f"some items still lack the late {label(path)}, and Minari has no way to say "
                    f"so: fill it, or {_INSTEAD}"
                )
        self._written = 0 if piece.first else self._written
        for path in self._states:
            columns[path] = self._state_rows(path, piece)
        numbers = {path: name for path, name in self._names.items() if path not in self._letters}
        arrays = arrays_of(columns, self._fields, numbers)
        arrays |= {self._names[path]: self._text(path, columns[path]) for path in self._letters}
        for path, name in self._per_step.items():
            column = piece.chunk.columns[path].reshape(count)
            arrays[name] = column.astype(plain_dtype(column.dtype.name), copy=False)
        done = [DONE] if is_number(self._fields.get(DONE)) and DONE not in self._per_step else []
        terminated = arrays.setdefault("terminations", ends(columns, done, count))
        arrays.setdefault("truncations", (piece.chunk.marks & END != 0) & (terminated == 0))
        hdf5.append(group, arrays, self._compressed, more=not piece.last)
        self._written += count
        if piece.last:
            group.attrs.update(id=piece.number, total_steps=self._written)

    def _state_rows(self, path: Path, piece: EpisodePart) -> NDArrayAny:
        now, after = piece.chunk.columns[path], piece.chunk.columns[following(path)]
        rows = np.concatenate([now[:1] if piece.first else self._newest[path], after])
        if (jumps := differing_rows(now, rows[:-1])).any():
            step = self._written + jumps.argmax()
            raise SchemaError(
                f"in episode {piece.number}, {label(path)} of step {step} "
                f"is not the {dotted(following(path))!r} of the step before, and Minari keeps only "
                f"one of the two: {_INSTEAD}"
            )
        self._newest[path] = after[-1:].copy()
        return rows if piece.first else after

    def _text(self, path: Path, rows: NDArrayAny) -> NDArrayAny:
        self._letters[path].update(*rows)
        self._longest[path] = max(self._longest[path], *map(len, rows))
        if "\0" in self._letters[path]:
            raise SchemaError(f"{label(path)} holds '\\0', which Minari's text cannot: {_INSTEAD}")
        return rows

    def space(self, key: str) -> str:
        def describe(node: Any) -> dict[str, Any]:
            if isinstance(node, dict):
                members = {name_in_file((name,)): describe(inner) for name, inner in node.items()}
                return {"type": "Dict", "subspaces": members}
            if isinstance(node, tuple):
                return {"type": "Tuple", "subspaces": list(map(describe, node))}
            path = paths[node]
            if path not in self._letters:
                return _box(self._fields[path])
            letters, longest = "".join(sorted(self._letters[path])), self._longest[path]
            return {"type": "Text", "min_length": 0, "max_length": longest, "charset": letters}

        paths = [path for path in self._fields if path[0] == key]
        return json.dumps(describe(unflatten({path: n for n, path in enumerate(paths)})[key]))


def _box(field: Field) -> dict[str, Any]:
    """A buffer does not know its environment's bounds, so they are the dtype's."""
    dtype = np.dtype(plain_dtype(field.dtype))
    bounds: tuple[Any, Any] = (-np.inf, np.inf) if dtype.kind == "f" else (False, True)
    if dtype.kind in "iu":
        bounds = np.iinfo(dtype).min, np.iinfo(dtype).max
    low, high = (np.full(field.shape, bound, dtype).tolist() for bound in bounds)
    return {"type": "Box", "dtype": dtype.name, "shape": field.shape, "low": low, "high": high}
