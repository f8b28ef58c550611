"""The cells of json fields: each is one JSON document in UTF-8, or empty for null."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import numpy as np

from ..errors import SchemaError, show, show_bytes
from ..interrupts import unless_interrupt
from ..limits import MAX_JSON_DEPTH, MAX_JSON_DIGITS, MAX_JSON_VALUE_BYTES
from .dtypes import NDArrayAny, name_of
from .tree import Path, describe

_TOO_DEEP = f"is nested more than {MAX_JSON_DEPTH} deep"
_TOO_LARGE = f"is larger than {show_bytes(MAX_JSON_VALUE_BYTES)} as JSON"
_TOO_LONG = f"a number of more than {MAX_JSON_DIGITS} digits"
_INTEGER_BOUND = 10**MAX_JSON_DIGITS

_decode = msgspec.json.Decoder().decode
# It checks the syntax and builds nothing, so its time and memory do not depend on the content.
_scan = msgspec.json.Decoder(msgspec.Raw).decode
_GROUP_BYTES = 1 << 20
# For `bytes.translate`: a bracket as its step in depth, and a number as its pattern, like 0.0e-00.
_DEPTH_STEPS = bytes((byte in b"[{") + 255 * (byte in b"]}") for byte in range(256))
_NUMBER_PATTERNS = bytes(
    dict(zip(b"0123456789+-.eE", b"00000000000-.ee", strict=True)).get(byte, ord(" "))
    for byte in range(256)
)


def decode(cell: memoryview) -> Any:
    return _decode(cell) if cell else None


def encode(value: object, what: Path | str) -> bytes:
    """Refuses a value that would not come back as it is."""
    try:
        cell = msgspec.json.encode(_Copier(what).plain(value, ()))
    except unless_interrupt(UnicodeEncodeError) as error:
        raise SchemaError(
            f"{describe(what)} has the lone surrogate {show(error.object[error.start])}, "
            "which is not valid text"
        ) from None
    if len(cell) > MAX_JSON_VALUE_BYTES:
        raise SchemaError(f"a value of {describe(what)} {_TOO_LARGE}")
    return cell


class _Copier:
    """Copies one value into the types that JSON has. msgspec alone would turn NaN into null."""

    def __init__(self, what: Path | str) -> None:
        self._what = what
        self._least_bytes = 0

    def plain(self, value: Any, place: Path) -> Any:
        if isinstance(value, str):
            self._count(len(value))
            return str.__str__(value)
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int):
            if abs(value) >= _INTEGER_BOUND:
                raise self._refusal(_TOO_LONG, place, "store it as a string")
            return int(value)
        if isinstance(value, float):
            if not math.isfinite(value):
                raise self._refusal(str(value), place, "JSON has only finite numbers")
            return float(value)
        if isinstance(value, list | tuple | Mapping):
            return self._container(value, place)
        if isinstance(value, np.ndarray | np.generic) and (
            value.dtype.kind in "OU" or name_of(value.dtype)
        ):
            self._check_room(value.size)
            return self.plain(value.tolist(), place)
        raise self._refusal(
            f"a value of type {type(value).__name__}",
            place,
            "JSON has only dicts, lists, strings, numbers, bools and None",
        )

    def _container(self, value: Any, place: Path) -> Any:
        if len(place) == MAX_JSON_DEPTH:
            raise SchemaError(f"a value of {describe(self._what)} {_TOO_DEEP}, or contains itself")
        self._count(2 * len(value))
        if isinstance(value, list | tuple):
            return [self.plain(member, (*place, n)) for n, member in enumerate(value)]
        copy = {}
        for key, member in value.items():
            if not isinstance(key, str):
                raise self._refusal(f"the key {show(key)}", place, "JSON's keys are strings")
            copy[self.plain(key, place)] = self.plain(member, (*place, key))
        return copy

    def _count(self, size: int) -> None:
        """As it goes, since a small value that refers to one list many times can be vast."""
        self._check_room(size)
        self._least_bytes += size

    def _check_room(self, size: int) -> None:
        if self._least_bytes + size > MAX_JSON_VALUE_BYTES:
            raise SchemaError(f"a value of {describe(self._what)} {_TOO_LARGE}")

    def _refusal(self, found: str, place: Path, rule: str) -> SchemaError:
        inside = " at " + "".join(f"[{show(step)}]" for step in place) if place else ""
        return SchemaError(f"{describe(self._what)} has {found}{inside}: {rule}")


def check(data: memoryview, lengths: NDArrayAny) -> None:
    """Raise ValueError unless every cell can be decoded, and is within the limits.

    `data` is valid UTF-8. No step holds the interpreter's lock for more than about one cell.
    """
    for text in _scanned_groups(data, lengths):
        # Without these two escapes, every quote starts or ends a string.
        codes = np.frombuffer(text.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
        outside = codes[~np.logical_xor.accumulate(codes == ord('"'))].tobytes()
        # The sum passes the limit before it can overflow.
        depths = np.frombuffer(outside.translate(_DEPTH_STEPS), np.int8).cumsum(dtype=np.int8)
        if depths.max() > MAX_JSON_DEPTH:
            raise ValueError(f"a value {_TOO_DEEP}")
        _check_numbers(outside)


def _scanned_groups(data: memoryview, lengths: NDArrayAny) -> Iterator[bytes]:
    """Cells whose syntax is right, several at a time, with a space after each."""
    group: list[memoryview] = []
    first = start = 0
    for length in map(int, lengths[lengths > 0]):
        if length > MAX_JSON_VALUE_BYTES:
            raise ValueError(f"a value {_TOO_LARGE}")
        group.append(data[start : start + length])
        start += length
        try:
            _scan(group[-1])
        except unless_interrupt(RecursionError):
            raise ValueError(f"a value {_TOO_DEEP}") from None
        if start == len(data) or start - first + 256 * len(group) >= _GROUP_BYTES:
            yield b" ".join([*group, b""])
            group, first = [], start


def _check_numbers(outside: bytes) -> None:
    patterns = outside.translate(_NUMBER_PATTERNS)
    if b"0" * (MAX_JSON_DIGITS + 1) in patterns:
        raise ValueError(f"it has {_TOO_LONG}")
    # With so few digits, only a number with a long exponent can be too large for a float.
    stop = 0
    while (found := patterns.find(b"e000", stop)) >= 0:
        start, stop = patterns.rfind(b" ", 0, found) + 1, patterns.index(b" ", found)
        _decode(outside[start:stop])
