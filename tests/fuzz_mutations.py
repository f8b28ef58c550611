"""Changes one value of the msgpack in a fuzzer's input. Random bytes seldom pass the decoder."""

import math
import re

import msgpack

# What stands between the msgpack documents of an input. A file's input starts with a small number.
_BETWEEN = re.compile(rb"(^[\0-\3]|<record>|<request>|\r\n\r\n)")
_INTEGERS = [-(2**63), -1, 0, 1, 2, 3, 5, 255, 4096, 2**20, 2**31 - 1, 2**31, 2**52, 2**63 - 1]
_FLOATS = [0.0, -1.0, 0.5, 5e-324, 1e308, math.inf, math.nan]
_WORDS = ["", "int64", "int32", "uint8", "bool", "float64", "bfloat16", "str", "bytes", "str[]"]


def mutate_value(data, rng):
    parts, documents = _BETWEEN.split(data), {}
    for number, part in enumerate(parts):
        try:
            documents[number] = msgpack.unpackb(part)
        except ValueError:
            continue
    places = [(n, *place) for n, document in documents.items() for place in _places(document)]
    if not places:
        return data
    number, parent, key = rng.choice(places)
    if (roll := rng.random()) < 0.1:
        del parent[key]
    elif roll < 0.2:
        _, other, other_key = rng.choice(places)
        parent[key] = msgpack.unpackb(msgpack.packb(other[other_key]))
    else:
        parent[key] = _changed(parent[key], rng)
    parts[number] = msgpack.packb(documents[number])
    return b"".join(parts)


def _places(value):
    """Each container in `value` with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


def _changed(value, rng):
    match value:
        case bool():
            return not value
        case int() | None:
            return rng.choice(_INTEGERS)
        case float():
            return rng.choice(_FLOATS)
        case str():
            return rng.choice(_WORDS)
        case list():
            return [*value, *value[-1:]] if value else [rng.choice(_INTEGERS)]
        case bytes() if value:
            # One element of an array, whose size stays right.
            width = rng.choice([width for width in (1, 4, 8) if len(value) % width == 0])
            at, source = (rng.randrange(0, len(value), width) for _ in range(2))
            number = rng.choice(_INTEGERS).to_bytes(8, "little", signed=True)[:width]
            element = rng.choice([number, value[source : source + width]])
            return value[:at] + element + value[at + width :]
    return None
