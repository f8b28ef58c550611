"""From the arguments of `take`, `take_step` and their kin to requests. Nothing here does I/O."""

import numbers
import os

import numpy as np

from ..protocol import messages, rollouts
from ..protocol.data.tree import Path
from ..protocol.errors import InvalidRequestError, show
from ..protocol.limits import MAX_LEASE_SECONDS, check_count

_MAX_INT64 = 2**63 - 1


def take_request(
    n: object,
    lease: object,
    missing: object,
    partial: object,
    fields: list[str | Path] | None,
    coding: messages.FrameCoding,
) -> rollouts.Take:
    """The lease is named here, so that it can be released even if no reply comes."""
    if not isinstance(partial, bool | np.bool_):
        raise InvalidRequestError(f"partial is {show(partial)}, but must be True or False")
    return rollouts.Take(
        check_count(n, "the batch size"),
        fields=fields,
        coded_frames=coding,
        lease=_lease_seconds(lease),
        missing=_one_field(missing, "missing"),
        partial=bool(partial),
        name=os.urandom(12).hex(),
    )


def step_request(
    step: object,
    n: object,
    rank: object,
    world_size: object,
    balance: object,
    max_tokens: object,
    fields: list[str | Path] | None,
    coding: messages.FrameCoding,
) -> rollouts.TakeStep:
    """The server checks the arguments against each other."""
    return rollouts.TakeStep(
        check_count(step, "step", 0, _MAX_INT64),
        check_count(n, "n"),
        check_count(rank, "rank", 0),
        check_count(world_size, "world_size"),
        _one_field(balance, "balance"),
        None if max_tokens is None else check_count(max_tokens, "max_tokens", 1, _MAX_INT64),
        fields,
        coding,
    )


def commit_request(step: object) -> rollouts.CommitStep:
    return rollouts.CommitStep(check_count(step, "step", 0, _MAX_INT64))


def drops_request(after: object) -> rollouts.ListDrops:
    return rollouts.ListDrops(check_count(after, "after", 0, _MAX_INT64))


def _lease_seconds(value: object) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not 0 < value <= MAX_LEASE_SECONDS:  # type: ignore[operator]
        raise InvalidRequestError(
            f"lease is {show(value)}, but must be above 0 and at most {MAX_LEASE_SECONDS:,} "
            "seconds; it need not cover your work, since it is renewed while you hold the batch"
        )
    return float(value)  # type: ignore[arg-type]


def _one_field(name: object, option: str) -> str | Path | None:
    if name is not None and not isinstance(name, str | tuple):
        raise InvalidRequestError(
            f"{option} is {show(name)}, but must name one field, as a dotted name or a tuple"
        )
    return name
