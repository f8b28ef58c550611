"""The buffers of a mixture: whether they fit together, and which rows belong to each."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._buffer import Buffer
from .._sampling.priorities import pair_priorities
from ..protocol import messages
from ..protocol.data.tree import Path, label, select
from ..protocol.data.values import check_priorities, to_array, to_ids
from ..protocol.errors import InvalidRequestError, SchemaError, counted, show
from ..protocol.interrupts import unless_interrupt
from ..protocol.problems import Problem

_Names = Sequence[str | Path] | None
_Update = tuple[int, NDArray[np.int64], NDArray[np.float64]]


class Sources:
    def __init__(self, buffers: Sequence[Buffer]) -> None:
        self.buffers = _listed(buffers)
        self.backends = [buffer._backend for buffer in self.buffers]
        # Each source's dtypes and shapes in words, once it has a schema.
        self._fields: dict[int, dict[Path, str]] = {}
        self._end_flags: dict[int, Sequence[Path]] = {}
        # Fields are added to one source after another. A batch has those that all its parts have.
        self.added: frozenset[Path] = frozenset()
        # The values of `fields` for which those agree.
        self._agreeing: set[tuple[str | Path, ...] | None] = set()
        sizes = [self.refresh(place).config.get("group_size") for place in range(len(self))]
        for place, size in enumerate(sizes):
            if size != sizes[0]:
                first, other = (f"groups of {n}" if n else "no groups" for n in (sizes[0], size))
                raise InvalidRequestError(
                    f"{self.name(0)} has {first}, but {self.name(place)} has {other}: "
                    "a mixture counts groups, so its buffers need the same group_size"
                )
        self.group_size: int = sizes[0] or 1

    def __len__(self) -> int:
        return len(self.buffers)

    def name(self, place: int) -> str:
        """With its place, since buffers on different servers may have the same name."""
        return f"buffer {self.buffers[place].name!r} (source {place})"

    def refresh(self, place: int) -> messages.Info:
        info = self.backends[place].usable_info()
        if info.traits().consumes:
            raise InvalidRequestError(
                f"{self.name(place)} cannot be mixed: its samples remove items, which would be "
                "lost whenever another source fails; sample it by itself, and use concat()"
            )
        self.added |= set(info.added_fields)
        if info.schema is not None:
            self._end_flags[place] = info.end_flags
            fields = {spec.path: f"{spec.dtype} of shape {spec.shape}" for spec in info.schema}
            if fields != self._fields.get(place):
                self._fields, self._agreeing = self._fields | {place: fields}, set()
        return info

    def learn_fields(self, place: int) -> None:
        """Of a source that has given rows, and so has a schema by now."""
        if place not in self._fields:
            self.refresh(place)

    def check_fields(self, names: _Names) -> None:
        key = None if names is None else tuple(names)
        agreeing, known = self._agreeing, sorted(self._fields.items())
        if key in agreeing or len(known) < 2:
            return
        paths = list(dict.fromkeys(path for _, fields in known for path in fields))
        (first, expected), *others = known
        for path in paths if names is None else select(paths, *names):
            if path in self.added and not all(path in fields for _, fields in known):
                continue
            for place, fields in others:
                if fields.get(path) != expected.get(path):
                    raise SchemaError(
                        f"{label(path)} is {expected.get(path, 'missing')} in {self.name(first)}, "
                        f"but {fields.get(path, 'missing')} in {self.name(place)}: "
                        "give mix() fields= with only the fields that are alike"
                    )
        self._compare_end_flags(dict(known))
        agreeing.add(key)

    def _compare_end_flags(self, fields: dict[int, dict[Path, str]]) -> None:
        """One source's own episode ends can hide that it lacks the `roles` of the others."""
        for place, other in itertools.permutations(fields, 2):
            for path in self._end_flags[other]:
                if path in fields[place] and path not in self._end_flags[place]:
                    sentence = (
                        f"{label(path)} is an end flag in {self.name(other)}, but not in "
                        f"{self.name(place)}, whose episodes and discounts ignore it; create the "
                        "buffers of a mixture with the same roles="
                    )
                    self.backends[place].report(Problem("roles of a mixture", sentence))

    def is_limited(self, place: int) -> bool:
        """Whether a source that gives no rows has items, and a limiter that may hold them back."""
        if not (self.backends[place].config or {}).get("samples_per_insert"):
            return False
        info = self.refresh(place)
        enough: bool = info.size >= max(info.config["min_size"], 1)
        return enough and bool(info.config["samples_per_insert"])

    def route(self, ids: Any, priorities: Any, source: Any) -> list[_Update]:
        """Each source's part of an update. All of it is checked before any part is sent."""
        ids = to_ids(ids)
        wanted, values = pair_priorities(ids, priorities)
        check_priorities(values)
        places = self._places(source, ids.shape)
        masks = ((place, places == place) for place in range(len(self)))
        return [(place, wanted[own], values[own]) for place, own in masks if own.any()]

    def _places(self, source: Any, shape: tuple[int, ...]) -> NDArray[np.int64]:
        try:
            places = to_array(source, "source")
        except unless_interrupt(SchemaError):
            places = None
        if places is None or (places.size and places.dtype.kind not in "iu"):
            raise InvalidRequestError(
                f"source is {show(source)}, but must be integers: pass batch.source"
            )
        if places.shape != shape[: places.ndim]:
            raise InvalidRequestError(
                f"source has shape {places.shape}, but must have one value for each row of ids, "
                f"whose shape is {shape}"
            )
        for place in (places.min(), places.max()) if places.size else ():
            if not 0 <= place < len(self):
                raise InvalidRequestError(
                    f"there is no source {place} in a mixture of {counted(len(self), 'buffer')}"
                )
        if places.shape != shape:
            # As for the `step_ids` of windows.
            places = np.broadcast_to(places[(..., *[None] * (len(shape) - places.ndim))], shape)
        return places.reshape(-1)


def _listed(buffers: object) -> list[Buffer]:
    if not isinstance(buffers, list | tuple) or not buffers:
        raise InvalidRequestError(
            f"buffers is {show(buffers)}, but must be a list of one or more buffers"
        )
    for place, buffer in enumerate(buffers):
        if not isinstance(buffer, Buffer):
            raise InvalidRequestError(
                f"source {place} is {show(buffer)}, but must be a Buffer from a replayhub.Client: "
                "a mixture takes no names, mixtures or buffers of an AsyncClient"
            )
    return list(buffers)
