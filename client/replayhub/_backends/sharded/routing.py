"""How a command for a whole buffer reaches its shards: one function for each `Routing`.

Each takes the buffer's state, the command, its request and the seconds that it may wait.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple, replace

from ...protocol import commands, messages, rollouts
from ...protocol.commands import Command, Routing
from ...protocol.data.arrays import pack
from ...protocol.data.leaves import unpack_values
from ...protocol.data.schema import Schema
from ...protocol.data.values import NO_ID
from ...protocol.errors import InvalidRequestError, ReplayHubError
from ...protocol.interrupts import is_interrupt, unless_interrupt
from ..unfinished import CallState
from . import by_id, drops, infos, leases, snapshot_sets
from .rows import count_of, view
from .sampling.sampler import ShardedSampler
from .sampling.taker import ShardedTaker
from .state.shard_map import ShardMap
from .state.sharded_state import ShardedState
from .storing.store import ShardedStore

_Command = Command[Any, Any]
_Route = Callable[[ShardedState, _Command, Any, float], Struct]


def _refuse(state: ShardedState, command: _Command, request: Struct, wait: float) -> NoReturn:
    raise InvalidRequestError(f"{command.verb!r} is a call to one shard, not to a whole buffer")


def _refuse_shards(
    state: ShardedState, command: _Command, request: Struct, wait: float
) -> NoReturn:
    raise InvalidRequestError(
        f"{command.verb.replace('-', '_')} cannot work in buffer {state.shard_map.name!r}, because "
        "it has shards: use a buffer on one server, or take()"
    )


def _place_rows(
    state: ShardedState, command: _Command, request: messages.Store, wait: float
) -> Any:
    store_rows(state, request, wait, call := CallState())
    return call.result


def store_rows(state: ShardedState, request: messages.Store, wait: float, call: CallState) -> None:
    """All of the rows or none. It goes on with `call`, and sets its result."""
    if not call.parts:
        count = count_of(request)
        state.adopt_schema(request, count)
        if not count:
            call.result = next(iter(state.shard_map.ask_live(commands.STORE, request).values()))
            return
        call.parts = (ShardedStore(state, state.placement, request, count),)
    store: ShardedStore = call.parts[0]
    try:
        store.resume(request)
        call.result = store.run(wait, wait_for_lost=True)
    except BaseException as error:
        if is_interrupt(error) and store.pause():
            raise
        call.parts = ()
        store.release()
        if len(ids := store.ids[store.ids != NO_ID]):
            _delete_quietly(state.shard_map, messages.Delete(pack(ids)))
        raise


def _delete_quietly(shard_map: ShardMap, request: messages.Delete) -> None:
    try:
        shard_map.ask(commands.DELETE, by_id.split(shard_map, request), every=False)
    except unless_interrupt(ReplayHubError):
        return


def _split_draw(
    state: ShardedState, command: _Command, request: messages.Sample, wait: float
) -> Any:
    """Without skeletons, the outcome is the command's reply and never a batch."""
    return ShardedSampler(state.shard_map, state.stats, skeletons=None).draw(request, wait)


def _split_take(state: ShardedState, command: _Command, request: rollouts.Take, wait: float) -> Any:
    """If it fails, what it has leased comes back only when the lease runs out."""
    return ShardedTaker(state.shard_map, state.stats, request, claims=[]).take(wait)


def _ack_by_lease(
    state: ShardedState, command: _Command, request: rollouts.Ack, wait: float
) -> Any:
    leases.ack(state.shard_map, request, CallState())
    return rollouts.Acked()


def _reprioritize_by_id(
    state: ShardedState, command: _Command, request: messages.UpdatePriorities, wait: float
) -> messages.Applied:
    """A learner goes on without a lost shard, whose priorities count as stale."""
    real = by_id.ids_of(request.ids) != NO_ID
    state.check_priorities(pack(np.where(real, view(request.priorities), 0)))  # type: ignore[arg-type]
    try:
        return by_id.change(state.shard_map, command, request, every=False)
    finally:
        state.stats.all_changed()


def _rewrite_by_id(
    state: ShardedState, command: _Command, request: messages.Update, wait: float
) -> messages.Applied:
    """Checked here first: one shard must not take its rows while another refuses its own."""
    if state.schema is None:
        state.info()
    if state.schema is None:
        return messages.Applied(0, int(np.count_nonzero(by_id.ids_of(request.ids) != NO_ID)))
    shape, late = request.ids.shape, state.schema.late  # type: ignore[union-attr]
    values, name = unpack_values(request.fields), state.shard_map.name
    state.check_values(lambda schema: schema.conform_some(values, shape, name))
    try:
        return by_id.change(state.shard_map, command, request, every=True)
    finally:
        # A late field makes items drawable, and a new version may drop them.
        if late or state.shard_map.config.get("min_version") is not None:
            state.stats.all_changed()


@contextlib.contextmanager
def _changing_sizes(state: ShardedState) -> Iterator[None]:
    try:
        yield
    finally:
        state.placement.forget()
        state.stats.all_changed()


def _remove_by_id(
    state: ShardedState, command: _Command, request: messages.Delete, wait: float
) -> messages.Applied:
    with _changing_sizes(state):
        return by_id.change(state.shard_map, command, request, every=True)


def _sum(state: ShardedState, command: _Command, request: Struct, wait: float) -> Any:
    replies = state.shard_map.ask_live(command, request).values()
    return command.reply(*map(sum, zip(*map(astuple, replies), strict=True)))


def _change_all(state: ShardedState, command: _Command, request: Struct, wait: float) -> Any:
    state.shard_map.require_all()
    with _changing_sizes(state):
        replies = state.shard_map.ask_all(command, request)
    state.shard_map.note_new_sizes()
    return next(iter(replies.values()))


def _first_decides(
    state: ShardedState, command: _Command, request: messages.ProposeSchema, wait: float
) -> messages.SchemaReply:
    return messages.SchemaReply(state.propose_schema(Schema.from_specs(request.schema)).specs())


def _widen_all(
    state: ShardedState, command: _Command, request: messages.AddField, wait: float
) -> messages.Empty:
    """No shard can give a field back, so one that would refuse it must stop the others."""
    shard_map = state.shard_map
    shard_map.require_all()
    if state.info().schema is not None:
        # A shard that has had no item may lack the schema.
        shard_map.ask_all(commands.PROPOSE_SCHEMA, state.first_schema())
    shard_map.ask_all(command, replace(request, check_only=True))
    try:
        with _changing_sizes(state):
            shard_map.ask_all(command, request)
    except unless_interrupt(ReplayHubError) as error:
        raise type(error)(f"{error}; other shards may have the field, so repeat the call") from None
    state.info()
    return messages.Empty()


def _longest_list(
    state: ShardedState, command: _Command, request: Struct, wait: float
) -> messages.AddedFields:
    return state.list_added()


def _save_snapshot_set(
    state: ShardedState, command: _Command, request: messages.TakeSnapshot, wait: float
) -> messages.SnapshotEntry:
    return snapshot_sets.save(state.shard_map, request)


def _list_snapshot_sets(
    state: ShardedState, command: _Command, request: Struct, wait: float
) -> messages.SnapshotList:
    return snapshot_sets.listing(state.shard_map)


def _delete_snapshot_set(
    state: ShardedState, command: _Command, request: messages.DeleteSnapshot, wait: float
) -> messages.Empty:
    snapshot_sets.delete(state.shard_map, request)
    return messages.Empty()


def _restore_snapshot_set(
    state: ShardedState, command: _Command, request: messages.Restore, wait: float
) -> messages.SnapshotEntry:
    shard_map = state.shard_map
    saved = snapshot_sets.choose(shard_map, request.name)
    parts = {shard: replace(request, name=one.file or one.name) for shard, one in saved.items()}
    # No shard can undo a restore, so one that would refuse it must stop the others.
    checks = {shard: replace(part, check_only=True) for shard, part in parts.items()}
    try:
        shard_map.ask(command, checks, every=True)
    except unless_interrupt(InvalidRequestError) as error:
        # A server of the first release cannot check.
        if "unknown field `check_only`" not in str(error):
            raise
    try:
        with _changing_sizes(state):
            shard_map.ask(command, parts, every=True)
    except unless_interrupt(ReplayHubError) as error:
        raise type(error)(f"{error}; the other shards may have been restored") from None
    finally:
        state.schema = None
    shard_map.note_new_sizes()
    return infos.whole_snapshot(list(saved.values()))


def _with_map(call: Callable[[ShardMap, _Command, Any], Struct]) -> _Route:
    """For a call that never waits, and needs only to know where the shards are."""
    return lambda state, command, request, wait: call(state.shard_map, command, request)


ROUTES: dict[Routing, _Route] = {
    Routing.ONE_SHARD: _refuse,
    Routing.ONE_SERVER: _refuse_shards,
    Routing.PLACE_ROWS: _place_rows,
    Routing.SPLIT_DRAW: _split_draw,
    Routing.SPLIT_TAKE: _split_take,
    Routing.ACK_BY_LEASE: _ack_by_lease,
    Routing.RELEASE_BY_LEASE: _with_map(leases.release),
    Routing.RENEW_BY_LEASE: _with_map(leases.renew),
    Routing.REPRIORITIZE_BY_ID: _reprioritize_by_id,
    Routing.REWRITE_BY_ID: _rewrite_by_id,
    Routing.REMOVE_BY_ID: _remove_by_id,
    Routing.READ_BY_ID: _with_map(by_id.read),
    Routing.READ_EPISODES: _with_map(by_id.read_episodes),
    Routing.SUM: _sum,
    Routing.MERGE_BY_AGE: _with_map(by_id.merge_by_age),
    Routing.MERGE_SHUFFLED: _with_map(by_id.merge_shuffled),
    Routing.MERGE_PAGES: _with_map(by_id.merge_pages),
    Routing.MERGE_DROPS: _with_map(drops.merge),
    Routing.CHANGE_ALL: _change_all,
    Routing.FIRST_DECIDES: _first_decides,
    Routing.WIDEN_ALL: _widen_all,
    Routing.LONGEST_LIST: _longest_list,
    Routing.SAVE_SNAPSHOT_SET: _save_snapshot_set,
    Routing.LIST_SNAPSHOT_SETS: _list_snapshot_sets,
    Routing.RESTORE_SNAPSHOT_SET: _restore_snapshot_set,
    Routing.DELETE_SNAPSHOT_SET: _delete_snapshot_set,
}
