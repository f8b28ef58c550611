"""The files of values that could not be read, for as long as an item needs what was wrong."""

import contextlib
from typing import NamedTuple

import numpy as np

from replayhub.protocol.errors import StorageError

from ....core.contents import Contents
from ....core.extents import OFFSET_BITS, Extents
from ....core.kernels import Ints
from ....persistence.value_files import UnreadableValueError, ValueFiles

# Of ids in a sentence, and of sentences among a buffer's problems.
_SHOWN = 5
_PUT_BACK = "put back a good copy of the file"
_START_OVER = f"{_PUT_BACK}, restore a snapshot, or clear the buffer"


class _Fault(NamedTuple):
    sentence: str
    # Of a byte that could not be read, or None for the whole file.
    address: int | None


class ValueFaults:
    def __init__(self, files: ValueFiles) -> None:
        self._files = files
        self._by_file: dict[int, _Fault] = {}

    def __bool__(self) -> bool:
        return bool(self._by_file)

    def _shown(self) -> list[tuple[int, _Fault]]:
        return sorted(self._by_file.copy().items())[:_SHOWN]

    def sentences(self) -> list[str]:
        return [fault.sentence for _, fault in self._shown()]

    def check_sizes(self, contents: Contents) -> None:
        """For new contents: what can be told without reading anything."""
        self._by_file = {
            number: fault
            for number, fault in self._by_file.items()
            if fault.address is not None and len(_affected(contents, number, fault.address))
        }
        sizes = self._files.sizes()
        for number, live in contents.columns.disk_arena.bytes_by_file.items():
            if sizes.get(number, 0) < live:
                what = (
                    f"{self._files.path(number)} is {'cut short' if number in sizes else 'missing'}"
                )
                sentence = f"{what}, so some items cannot be read; {_START_OVER}"
                self._by_file[number] = _Fault(sentence, None)

    def note(self, contents: Contents, error: UnreadableValueError) -> StorageError:
        """The error, with the items that it concerns. That takes a pass over the buffer."""
        number, address = error.address >> OFFSET_BITS, None if error.whole_file else error.address
        slots = contents.columns.slots_using(_affected(contents, number, address))
        ids = np.sort(contents.slots.ids[slots])
        named = ", ".join(map(str, ids[:_SHOWN].tolist()))
        remedy = f"{_PUT_BACK}, or delete the items that need it: {named}"
        if not 0 < len(ids) <= _SHOWN:
            remedy = f"{len(ids):,} items need it, so {_START_OVER}" if len(ids) else _START_OVER
        self._by_file[number] = fault = _Fault(f"{error}; {remedy}", address)
        return StorageError(fault.sentence)

    def to_try_again(self, contents: Contents) -> dict[int, tuple[Extents, Ints]]:
        """A value of each file that is listed. Faults that no item suffers from are dropped."""
        arena, values = contents.columns.disk_arena, {}
        for number in self._by_file.keys() - arena.bytes_by_file.keys():
            del self._by_file[number]
        for number, fault in self._shown():
            if len(last := _affected(contents, number, fault.address)[-1:]):
                values[number] = arena.extents(last), arena.sizes(last)
            else:
                del self._by_file[number]
        return values

    def try_again(self, values: dict[int, tuple[Extents, Ints]]) -> list[int]:
        """The files that can be read now. It waits for the disk."""
        cured = []
        for number, (extents, sizes) in values.items():
            with contextlib.suppress(UnreadableValueError):
                self._files.read_joined(extents, sizes)
                self._files.measure(number)
                cured.append(number)
        return cured

    def forget(self, numbers: list[int]) -> None:
        for number in numbers:
            self._by_file.pop(number, None)


def _affected(contents: Contents, number: int, address: int | None) -> Ints:
    """The handles of the blobs in a file, or of those that have this byte."""
    arena = contents.columns.disk_arena
    handles = arena.in_file(number)
    if address is None:
        return handles
    starts = arena.extents(handles).addresses
    return np.asarray(handles[(starts <= address) & (address < starts + arena.sizes(handles))])
