"""Checks a sample request against a buffer. One that could never be served fails here."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from replayhub.protocol import messages
from replayhub.protocol.data.schema import Schema
from replayhub.protocol.data.tree import Path, dotted
from replayhub.protocol.errors import InvalidRequestError, SchemaError, counted
from replayhub.protocol.limits import MAX_REPLY_BYTES, MAX_STEPS, check_count, too_large

from ..config import Config
from ..contents import Contents
from ..episodes.roles import Roles
from ..episodes.windows import WHOLE_EPISODES, Window
from ..policies.delivery import DeliveryPolicy
from ..policies.samplers import DrawOptions
from ..storage.layout import StorageLayout
from ..system_columns import system_bytes
from .offsets import OffsetList, offset_lists

# A step's id, weight, probability, priority, discount and flags, and its system columns.
_STEP_EXTRAS = 34 + system_bytes(replies_only=True)
GOAL_FIELDS: tuple[Path, ...] = (
    ("obs", "desired_goal"),
    ("next_obs", "desired_goal"),
    ("next_obs", "achieved_goal"),
)
# Of a request whose query is kept. Offsets are long, and become a list and arrays of numbers.
_MAX_KEY_BYTES, _MAX_OFFSETS_KEY_BYTES, _KEPT_PER_KEY_BYTE = 4096, 1 << 16, 64


# Where a field is read: at each step of a row, or at the last step of each one's n-step return;
# the same for a window's earliest step alone; and from `AT_OFFSETS` on, at each list of offsets.
EACH, LAST, EARLIEST, LAST_OF_EARLIEST, AT_OFFSETS = range(5)


class FieldGroup(NamedTuple):
    """Fields that are read from the same steps."""

    # Those in columns, and those in the arena.
    plain: tuple[Path, ...]
    indirect: tuple[Path, ...]
    source: int
    # The axis of steps that they have in each row, if any.
    axes: tuple[int, ...]


class Query(Struct):
    options: DrawOptions
    request: messages.Sample
    reply_limit: int
    # The option that asks for more than one step at a time, if any.
    multi_step_option: str | None = None
    # Where draws may start. None is anywhere.
    window: Window | None = None
    paths: list[Path] = msgspec.field(default_factory=list)
    first_only: list[Path] = msgspec.field(default_factory=list)
    # All of `paths`, except a reward that `n_step` sums.
    groups: list[FieldGroup] = msgspec.field(default_factory=list)
    # The reader's `Shaper`s for it, with and without row views.
    shapers: dict[bool, Any] = msgspec.field(default_factory=dict)
    # How many rows each of the `n` draws gives.
    group_size: int = 1
    # For how many agents each return is worked out.
    agents: int = 1
    offsets: list[OffsetList] = msgspec.field(default_factory=list)
    # The steps of each row's window, with its burn-in.
    span: int = 1
    # What each row adds to a reply, apart from values of variable length.
    row_bytes: int = 0
    # The cost of each row, which `costs` works out when it is first needed.
    row_cost: list[int] = msgspec.field(default_factory=list)


def query_of(request: messages.Sample, contents: Contents, reply_limit: int) -> Query:
    """Each kind of request is checked once. The query and its options are the caller's own."""
    # Without the arguments that change from call to call.
    steady = replace(request, riders=(), beta=None, race=0, chosen=None)
    key, prepared = (msgspec.msgpack.encode(steady), reply_limit), contents.prepared
    query: Query | None = prepared.get(key)
    if query is None:
        query = _make_query(steady, contents, reply_limit)
        if len(key[0]) <= (_MAX_OFFSETS_KEY_BYTES if steady.offsets else _MAX_KEY_BYTES):
            offsets_bytes = _KEPT_PER_KEY_BYTE * len(key[0]) if steady.offsets else 0
            prepared.charge(len(query.paths), offsets_bytes)
            prepared[key] = query
    beta = query.options.beta if request.beta is None else request.beta
    if not 0 <= beta < math.inf:
        raise InvalidRequestError(f"beta is {beta}, but must be finite and not negative")
    return replace(query, request=request, options=replace(query.options, beta=beta))


def query_for_get(
    contents: Contents,
    fields: messages.FieldNames | None,
    coded_frames: messages.FrameCoding,
    reply_limit: int = MAX_REPLY_BYTES,
) -> Query:
    """For rows that are not drawn."""
    request = messages.Sample(0, coded_frames=coded_frames)
    query = Query(DrawOptions(0, 0, False, "none", False), request, reply_limit)
    if (schema := contents.schema) is not None:
        query.paths = schema.select(fields)
        _group_fields(query, schema, contents.columns.layout)
    return query


def query_for_shape(contents: Contents, shape: messages.RowShape, reply_limit: int) -> Query:
    """For rows that are not drawn, so the sampler has no say. `shape` may be a `Get`."""
    request = messages.Sample(0, **shape.shape_options())
    if isinstance(shape, messages.Get):
        request.fields, request.coded_frames = shape.fields, shape.coded_frames
    query = Query(DrawOptions(0, 0, False, "none", False), request, reply_limit)
    _shape(query)
    if query.multi_step_option:
        contents.delivery.require("multi_step", query.multi_step_option, contents.name)
    _choose_fields(query, contents)
    return query


def query_for_draw(contents: Contents, n: int) -> Query:
    """For rows that are not read."""
    return _start_query(messages.Sample(n), contents, MAX_REPLY_BYTES)


def _start_query(request: messages.Sample, contents: Contents, reply_limit: int) -> Query:
    options = _draw_options(request, contents.name, contents.config, contents.delivery)
    return Query(options, request, reply_limit, group_size=contents.config.group_size or 1)


def check_reply(query: Query, rows: int) -> None:
    steps = query.span * (query.request.n_step or 1)
    if query.agents > 1 and rows:
        what = "the number of steps that a batch reads for all agents"
        check_count(rows * steps * query.agents, what)
    if (steps := steps + sum(each.neighbours.count for each in query.offsets)) > 1 and rows:
        check_count(rows * steps, "the number of steps that a batch reads")
    if (size := rows * query.row_bytes) > query.reply_limit:
        what = f"a reply of {counted(rows * query.span, 'item')}"
        raise too_large(what, size, query.reply_limit, "ask for fewer items or fields")


def _make_query(request: messages.Sample, contents: Contents, reply_limit: int) -> Query:
    query = _start_query(request, contents, reply_limit)
    _shape(query)
    _check_draws(query, contents.name, contents.config, contents.delivery)
    _choose_fields(query, contents)
    check_reply(query, request.n * query.group_size)
    return query


def _choose_fields(query: Query, contents: Contents) -> None:
    request, schema = query.request, contents.schema
    if option := query.multi_step_option or (query.window and f"stride={request.stride}"):
        require_links_usable(contents, option)
    if schema is None:
        return
    query.paths = schema.select(request.fields)
    if request.first_only is not None:
        query.first_only = schema.select(request.first_only)
    if query.multi_step_option or request.gamma is not None or request.sequence_length:
        _check_fields(query, contents.name, schema, contents.roles)
    if request.offsets:
        query.offsets = offset_lists(request, schema, contents.roles, set(query.paths))
    _group_fields(query, schema, contents.columns.layout)


def require_links_usable(contents: Contents, option: str) -> None:
    """Refuse an option that reads linked steps, where some of those may not be ready."""
    if contents.columns.layout.completes_later:
        what = "group_by" if contents.config.group_by else "the late fields"
        _refuse_pair(option, f"{what} of buffer {contents.name!r}")


def _group_fields(query: Query, schema: Schema, layout: StorageLayout) -> None:
    roles, sums = layout.roles, (query.request.n_step or 1) > 1
    from_last = roles.from_last if sums else frozenset()
    window = (query.span,) if query.request.sequence_length else ()
    axes = [window, window, (), (), *((each.neighbours.count,) for each in query.offsets)]
    sources = {
        path: LAST_OF_EARLIEST if path in from_last else EARLIEST for path in query.first_only
    }
    query.row_bytes = _STEP_EXTRAS * query.span
    for source, each in enumerate(query.offsets, AT_OFFSETS):
        sources |= dict.fromkeys(each.paths, source)
        query.row_bytes += len(each.names) * each.neighbours.count
    groups, indirect = defaultdict(list), set(layout.indirect)
    for path in query.paths:
        source = sources.get(path, LAST if path in from_last else EACH)
        query.row_bytes += schema.field_bytes[path] * math.prod(axes[source])
        if not (sums and path == roles.reward):
            groups[source].append(path)
    query.groups = [
        FieldGroup(
            tuple(path for path in paths if path not in indirect),
            tuple(path for path in paths if path in indirect),
            source,
            axes[source],
        )
        for source, paths in groups.items()
    ]


def _draw_options(
    request: messages.Sample, name: str, config: Config, delivery: DeliveryPolicy
) -> DrawOptions:
    n = check_count(request.n, "the batch size")
    if request.replace and (option := delivery.why_distinct()):
        raise InvalidRequestError(
            f"replace=True cannot work in buffer {name!r}: its {option} never repeats"
        )
    replaces = config.replace if request.replace is None else request.replace
    if size := config.group_size:
        check_count(n * size, "the number of items in the batch")
    if not replaces and n * (size or 1) > config.whole_capacity:
        things = f"groups of {size}" if size else "items"
        raise InvalidRequestError(
            f"a batch of {n} distinct {things} can never be drawn from buffer {name!r}, "
            f"whose capacity is {config.whole_capacity}"
        )
    return DrawOptions(n, config.beta, replaces, request.normalize, config.stratified)


def _shape(query: Query) -> None:
    """Checks the options against each other."""
    request = query.request
    n_step, length = request.n_step, request.sequence_length
    if n_step is not None:
        check_count(n_step, "n_step", 1, MAX_STEPS)
        if request.gamma is None:
            raise InvalidRequestError(f"n_step={n_step} needs gamma, to discount the rewards")
        if n_step > 1:
            query.multi_step_option = f"n_step={n_step}"
    if request.gamma is not None and not 0 <= request.gamma <= 1:
        raise InvalidRequestError(f"gamma is {request.gamma}, but must be from 0 to 1")
    if length is not None:
        query.window = _window(request, length)
        query.span = check_count(request.burn_in, "burn_in", 0, MAX_STEPS) + length
        if length > 1:
            query.multi_step_option = f"sequence_length={length}"
        elif request.burn_in:
            query.multi_step_option = f"burn_in={request.burn_in}"
    elif request.burn_in:
        raise InvalidRequestError("burn_in needs sequence_length")
    elif request.pad or request.cross_episodes:
        option = "pad" if request.pad else "cross_episodes"
        raise InvalidRequestError(f"{option} needs sequence_length")
    elif request.stride != 1 or request.first_only is not None:
        option = "stride" if request.stride != 1 else "first_only"
        raise InvalidRequestError(f"{option} needs sequence_length")
    if request.offsets:
        _refuse_pair("offsets", f"sequence_length={length}" if length else None)
        query.multi_step_option = "offsets"
    elif request.pad_mode is not None and (length or request.offsets is None):
        raise InvalidRequestError("pad_mode needs offsets; windows are always padded with zeros")
    if request.hindsight is not None:
        if not 0 <= request.hindsight.ratio <= 1:
            raise InvalidRequestError(
                f"ratio is {request.hindsight.ratio}, but must be from 0 to 1"
            )
        _refuse_pair(
            "hindsight", f"sequence_length={length}" if length else query.multi_step_option
        )
        query.multi_step_option = "hindsight"
    if request.whole_episodes:
        _refuse_pair(
            "sample_episodes", f"sequence_length={length}" if length else query.multi_step_option
        )
        _refuse_pair("sample_episodes", None if request.gamma is None else "gamma")
        query.multi_step_option, query.window = "sample_episodes", WHOLE_EPISODES


def _check_draws(query: Query, name: str, config: Config, delivery: DeliveryPolicy) -> None:
    request, length = query.request, query.request.sequence_length
    if length:
        needed = 1 if request.pad else length
        most = (config.capacity - needed + 1) * (len(config.shard.urls) if config.shard else 1)
        if most < (1 if query.options.replace else request.n):
            raise InvalidRequestError(
                f"{counted(request.n, 'window')} of sequence_length={length} can never be "
                f"drawn from buffer {name!r}, whose capacity is {config.capacity}"
            )
    if length or request.whole_episodes:
        delivery.require("windows", "sequence_length" if length else "sample_episodes", name)
    if query.multi_step_option:
        delivery.require("multi_step", query.multi_step_option, name)
        if delivery.traits.consumes:
            _refuse_pair(query.multi_step_option, f"{delivery.consuming_option} of buffer {name!r}")


def _window(request: messages.Sample, length: int) -> Window | None:
    check_count(length, "sequence_length", 1, MAX_STEPS)
    stride = check_count(request.stride, "stride")
    needed = 1 if request.pad else length
    if needed == stride == 1:
        return None
    return Window(needed, stride, request.cross_episodes and needed > 1)


def _refuse_pair(option: str, other: str | None) -> None:
    if other is not None:
        raise InvalidRequestError(f"{option} cannot work with {other}")


def _check_fields(query: Query, name: str, schema: Schema, roles: Roles) -> None:
    request = query.request
    if roles.unfit:
        raise SchemaError(
            f"field {roles.unfit[0]!r} of buffer {name!r} cannot end episodes: an end flag has "
            "the shape () or (1,), or else (A,) or (A, 1) with the same A agents in every flag; "
            "name another with roles= when you create the buffer"
        )
    if (request.n_step or 1) > 1:
        roles.need_reward(f"n_step={request.n_step}", name)
    if request.gamma is not None and (roles.agent_flags or (request.n_step or 1) > 1):
        query.agents = max(roles.agents, *roles.reward_axis, 1)
    if request.hindsight is None:
        return
    if roles.agent_flags or roles.reward_axis:
        error = SchemaError if roles.agent_flags else InvalidRequestError
        raise error(
            f"hindsight cannot work with the axis of agents in buffer {name!r}: give each agent "
            "its own stream, with writer(num_envs=...)"
        )
    needed = [*GOAL_FIELDS, roles.need_reward("hindsight", name)]
    for path in GOAL_FIELDS:
        if path not in schema.fields:
            raise SchemaError(f"hindsight needs the field {dotted(path)!r} in buffer {name!r}")
        if path in schema.variable:
            raise SchemaError(
                f"hindsight needs goals of a fixed shape, but {dotted(path)!r} varies"
            )
        if schema.fields[path].shape != schema.fields[GOAL_FIELDS[0]].shape:
            raise SchemaError(f"hindsight needs goals of one shape, but {dotted(path)!r} differs")
    needed += [path for path in schema.fields if path[0] == "info"]
    if request.hindsight.terminated:
        if roles.terminated is None:
            raise SchemaError(f"compute_terminated needs a terminated flag in buffer {name!r}")
        needed += roles.flags
    for path in needed:
        if path not in query.paths:
            raise InvalidRequestError(f"hindsight needs {dotted(path)!r}, which fields leaves out")
