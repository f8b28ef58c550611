"""Creates or finds the server's buffer, and refuses one that SB3 would misread."""

import logging
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from ... import (
    Buffer,
    BufferInfo,
    BufferNotFoundError,
    Client,
    ConflictError,
    InvalidRequestError,
)
from ...protocol.data.schema import Schema
from ...protocol.errors import counted
from ...protocol.interrupts import unless_interrupt
from ._converter import StepConverter

log = logging.getLogger("replayhub")

_REFUSED = {
    "token": "model.save() would write it as plain text; set REPLAYHUB_TOKEN instead",
    "capacity": "the model's buffer_size sets it",
    "schema": "the model's spaces set it",
    "roles": "the fields have the usual names",
    "n_step": "SB3 calls it 'n_steps'",
}


def check_options(options: Mapping[str, Any]) -> None:
    """The server checks the others."""
    for option in filter(_REFUSED.get, options):
        raise InvalidRequestError(f"RemoteReplayBuffer takes no {option!r}: {_REFUSED[option]}")


def create_or_join(
    client: Client, name: str, capacity: int, converter: StepConverter, options: Mapping[str, Any]
) -> tuple[Buffer, BufferInfo]:
    try:
        buffer = client.create_buffer(name, capacity=capacity, schema=converter.schema, **options)
        created = True
    except unless_interrupt(ConflictError):
        # Without the schema, which has to serve us but need not equal ours.
        buffer = client.create_buffer(name, capacity=capacity, exist_ok=True, **options)
        created = False
    info = buffer.info()
    if problem := _unfit(info.config):
        if created:
            # Left behind, it would conflict with the corrected options.
            client.delete_buffer(name)
        raise InvalidRequestError(f"buffer {name!r} has {problem}")
    converter.check(info.schema or _propose(buffer, converter), name)
    if info.size:
        age = timedelta(
            seconds=max(round((datetime.now(UTC) - info.created_at).total_seconds()), 0)
        )
        log.warning(
            "buffer %r was created %s ago and already holds %s, which this model will "
            "train on; unless you mean to share or resume it, use another name",
            *(name, age, counted(info.size, "step")),
        )
    return buffer, info


def find_again(
    client: Client, name: str, created_at: datetime, size: int
) -> tuple[Buffer, BufferInfo]:
    """The buffer that a pickle points to. A new one would silently take the place of its steps."""
    advice = (
        f"the saved replay buffer is only the address of its {counted(size, 'step')}; "
        "to go on without them, leave out load_replay_buffer()"
    )
    if not any(info.name == name for info in client.buffers()):
        raise BufferNotFoundError(f"{client.url} has no buffer {name!r}, and {advice}")
    buffer = client.buffer(name)
    info = buffer.info()
    if info.created_at != created_at:
        raise ConflictError(f"buffer {name!r} is not the one that was saved, and {advice}")
    if info.size < size:
        held = counted(info.size, "step")
        log.warning("buffer %r holds %s, but had %d when it was saved", name, held, size)
    return buffer, info


def _unfit(config: Mapping[str, Any]) -> str | None:
    # By name: no trait of another sampler could promise that every item has the same chance.
    if config["sampler"] != "uniform":
        return (
            f"sampler={config['sampler']!r}, but SB3 assumes uniform draws: it neither applies "
            "importance weights nor updates priorities; use kind='uniform'"
        )
    if config.get("group_by"):
        return "group_by, but SB3 draws single steps, not whole groups; create it without groups"
    if config["roles"] and any(config["roles"].values()):
        return "roles, but SB3 reads the fields with the usual names; create it without them"
    return None


def _propose(buffer: Buffer, converter: StepConverter) -> dict[str, Any]:
    """Give the buffer our schema, unless another writer is first. Returns the one that it has."""
    return buffer._backend.propose_schema(Schema.from_tree(converter.schema)).tree()
