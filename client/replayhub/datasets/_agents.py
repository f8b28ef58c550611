"""End flags with an axis of agents."""

from collections.abc import Iterable, Mapping

import numpy as np

from ..protocol.data.agents import agent_axis, agents_ended
from ..protocol.data.fields import Field, is_variable
from ..protocol.data.ragged import TEXT_TYPES
from ..protocol.data.tree import Path
from ._columns import Column, read_together


def has_agents(form: Field | str) -> bool:
    if isinstance(form, str) or is_variable(form) or form.dtype in TEXT_TYPES:
        return False
    return bool(agent_axis(form.shape))


def why_no_agents(
    flags: Mapping[Path, Column], others: Iterable[Column], *, one_episode: bool
) -> str | None:
    """None if the flags are those of agents that share their episodes."""
    forms = [column.form for column in flags.values()]
    axes = {None if isinstance(f, str) else agent_axis(f.shape) for f in forms} - {()}
    if len(axes) > 1 or None in axes or len(lengths := {c.rows for c in flags.values()}) > 1:
        return "the file's flags differ in shape"
    shared = any(not isinstance(c.form, str) and c.form.shape[:1] in axes for c in others)
    before, any_end, uneven, start = None, one_episode, False, 0
    for chunk in read_together(flags, lengths.pop() or 0):
        if not all(np.isin(rows, (0, 1)).all() for rows in chunk.values()):
            return "its values are not all 0 or 1"
        ended = agents_ended(chunk.values())
        over = ended.all(axis=1, keepdims=True)
        waiting = ended & ~over
        earlier = np.concatenate([np.zeros_like(ended[:1]) if before is None else before, waiting])
        if len(again := np.flatnonzero((earlier[:-1] & ~ended).any(axis=1))):
            return (
                f"one turns false again in row {start + again[0]}, before all are true, as the "
                "flags of environments that run side by side do"
            )
        any_end, uneven = any_end or bool(over.any()), uneven or bool(waiting.any())
        before, start = waiting[-1:], start + len(ended)
    if not (shared or uneven):
        return "no other column has that axis"
    return None if any_end else "they are never all true"
