"""What the SDK does to values before it sends them, on every path that writes."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..protocol import messages
from ..protocol.data.dtypes import NDArrayAny, name_of
from ..protocol.data.fields import Shape
from ..protocol.data.frames import Coder, Stacking, Stacks
from ..protocol.data.schema import Schema
from ..protocol.data.tree import Path, dotted
from ..protocol.data.values import Value, check_priorities
from ..protocol.errors import InvalidRequestError
from ..protocol.interrupts import unless_interrupt
from ..protocol.mass import USUAL_PRIORITY, MassRule

NO_SAFE_PRIORITY = -1.0


def adopt_schema(
    info: messages.Info,
    values: Mapping[Path, Value],
    lead: Shape,
    propose: Callable[[Schema], Schema],
) -> Schema:
    """The buffer's schema. If it has none, the one that these first values imply is proposed."""
    if info.schema is not None:
        return Schema.from_specs(info.schema)
    return propose(Schema.of_first_store(values, lead, info.name, info.config))


def safe_priority(config: Mapping[str, Any]) -> float:
    """A bound up to which every priority has a legal mass."""
    try:
        MassRule.of(config).check(USUAL_PRIORITY)
    except unless_interrupt(InvalidRequestError):
        return NO_SAFE_PRIORITY
    return USUAL_PRIORITY


def check_masses(
    priorities: NDArrayAny, safe: float, fetch_info: Callable[[], messages.Info]
) -> float:
    """Refuse the priorities that the server would refuse. Returns the `safe` for the next call.

    Above `safe` the config is fetched again, since configure() may have changed the rule.
    """
    largest = check_priorities(priorities)
    if largest <= safe:
        return safe
    config = fetch_info().config
    MassRule.of(config).check(largest)
    return safe_priority(config)


def code_frames(
    values: Mapping[Path, Value], batch_axes: int, frames: Mapping[str, int | None]
) -> dict[Path, Value]:
    """What does not look like frames is left for the server to name in its error."""
    coded, coder = {}, Coder()
    tables: dict[int, dict[bytes, int]] = {}
    for path, (array, origin) in values.items():
        if dotted(path) not in frames or not isinstance(array, np.ndarray) or not array.size:
            continue
        lead, shape, axis = array.shape[:batch_axes], array.shape[batch_axes:], frames[dotted(path)]
        if -len(shape) <= (axis or 0) < len(shape):
            stacking = Stacking(name_of(array.dtype), shape, axis and axis % len(shape))
            stacks = Stacks.of(stacking, lead, coder.code(array, stacking), tables)
            coded[path] = Value(stacks, origin)
    return coded
