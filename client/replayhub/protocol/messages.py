"""The bodies of requests and replies. docs/http.md describes them for other clients."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from .data.arrays import Array, FieldSpec, FieldSpecs, Leaf, Tree, WirePath
from .limits import (
    MAX_AXES,
    MAX_FIELDS,
    MAX_JSON_NUMBERS,
    MAX_OFFSET_NAMES,
    MAX_OFFSETS,
    MAX_RIDERS,
    MAX_STEPS,
    SERIAL_MASK,
)
from .members import Member, Members, Replacement
from .problems import Problems

MSGPACK = "application/msgpack"
JSON = "application/json"

# "<channel>:<sequence>". A request that repeats its channel's last number takes effect once.
KEY_HEADER = "replayhub-key"
# "<boot>:<revision>". Replies to changes carry it, and the SDK sends back the newest that it saw.
REVISION_HEADER = "replayhub-mark"
# On a reply, when the revision that the request sent back did not survive a restart.
LOST_HEADER = "replayhub-lost"
# How the dashboard names the client.
SENDER_HEADER = "replayhub-sender"
# See `members.shard_tag`. The request is refused unless the buffer is that shard.
SHARD_HEADER = "replayhub-shard"
# The seconds that the caller has waited before it sent this request, as for a retry.
WAITED_HEADER = "replayhub-waited"
# On a sample that is prefetched: how many earlier batches the caller will take first.
AHEAD_HEADER = "replayhub-ahead"

# A cursor's `steps` after a gap.
CUT_STEPS = -1
MAX_SENTENCE = 2000

CHANNEL_PATTERN = "[A-Za-z0-9_-]{1,64}"

Ids = Array | Annotated[list[int], Meta(max_length=MAX_JSON_NUMBERS)]
Priorities = Array | Annotated[list[float], Meta(max_length=MAX_JSON_NUMBERS)]
FieldName = str | WirePath
FieldNames = Annotated[list[FieldName], Meta(max_length=MAX_FIELDS)]
Serial = Annotated[int, Meta(ge=0, le=SERIAL_MASK)]
Strategy = Literal["future", "final", "episode"]
Normalize = Literal["batch", "buffer", "none"]
PadMode = Literal["edge", "zero"]
OffsetSteps = Annotated[
    list[Annotated[int, Meta(ge=-MAX_STEPS, le=MAX_STEPS)]],
    Meta(min_length=1, max_length=MAX_OFFSETS),
]
# A map by dotted names, or pairs, in which a name may also be a path.
Offsets = (
    Annotated[dict[str, OffsetSteps], Meta(max_length=MAX_OFFSET_NAMES)]
    | Annotated[list[tuple[FieldName, OffsetSteps]], Meta(max_length=MAX_OFFSET_NAMES)]
)
DropReason = Literal["stale", "timeout", "equal", "undeliverable"]
# How a reply sends frames: decoded, as a table of LZ4 blocks, or as one that may have patches too.
FrameCoding = bool | Literal["patches"]


class Request(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """No arguments."""


class Cursors(Struct, forbid_unknown_fields=True):
    """The position of each stream: its newest id (int64), and its episode's steps (int64) and
    return (float64) so far. Start with zeros; after a gap, give 0 and -1 for the first two.
    """

    previous: Array
    steps: Array
    returns: Array


class Streams(Request):
    """Links a store's rows to the steps before them.

    `stream_of` (int64) is each row's stream, by default 0. `last` (bool, per row) and
    `end_previous` (bool, per stream) end an episode at a row or at the stream's newest step.
    With `keep_flags`, `last` does not set the row's `truncated`.
    """

    cursors: Cursors
    stream_of: Array | None = None
    last: Array | None = None
    end_previous: Array | None = None
    keep_flags: bool = False


class Store(Request):
    """Columns with a leading batch axis, or with `single` one item without it.

    Items whose `has_priority` is false get the buffer's initial priority. With `partial`, a
    blocking buffer takes as many of the first items as it has room for. With `episode`, the
    items are one whole episode. A shard gives ids whose serials are above `after`.

    `items` may leave out late fields. For a late field that only some items have, `missing` has a
    bool for each item, and the values where it is true are ignored. With `partial` and `any_order`,
    items whose group has reserved a slot are stored even if earlier ones find no room. With
    `reserved_only` too, no other item is stored, and the request never waits for room.
    """

    items: Tree
    priorities: Priorities | None = None
    has_priority: Array | None = None
    partial: bool = False
    single: bool = False
    streams: Streams | None = None
    episode: bool = False
    after: Serial = 0
    missing: Tree | None = None
    any_order: bool = False
    reserved_only: bool = False
    # For a shard: the limiter of the whole buffer has let this call pass.
    admitted: bool = False


class UpdatePriorities(Request):
    ids: Ids
    priorities: Priorities


class Update(Request):
    ids: Ids
    fields: Tree


class Rider(Request):
    """An update that is sent along with another request.

    The server skips it if it has already seen this `sequence`, or a later one, on `channel`.
    """

    channel: Annotated[str, Meta(pattern=f"^{CHANNEL_PATTERN}$")]
    sequence: Annotated[int, Meta(ge=0, le=2**63 - 1)]
    update_priorities: UpdatePriorities | None = None
    update: Update | None = None


Riders = Annotated[tuple[Rider, ...], Meta(max_length=MAX_RIDERS)]


class HindsightOptions(Request):
    """Asks for new goals. With `terminated`, the client will work that flag out again."""

    strategy: Strategy = "future"
    ratio: float = 0.8
    terminated: bool = False


class RowShape(Request, kw_only=True):
    """Which steps each row has, beside the one that was drawn or named."""

    n_step: int | None = None
    gamma: float | None = None
    sequence_length: int | None = None
    pad: bool = False
    cross_episodes: bool = False
    stride: int = 1
    first_only: FieldNames | None = None
    burn_in: int = 0
    offsets: Offsets | None = None
    pad_mode: PadMode | None = None

    def shape_options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in RowShape.__struct_fields__}


class Sample(RowShape):
    n: int
    beta: float | None = None
    replace: bool | None = None
    normalize: Normalize = "batch"
    fields: FieldNames | None = None
    riders: Riders = ()
    hindsight: HindsightOptions | None = None
    whole_episodes: bool = False
    coded_frames: FrameCoding = False
    # For distinct draws by mass from shards. In a `standing` request, each shard ranks its
    # candidates with the seed `race`. In the sample, `chosen` lists the ids picked across shards.
    race: Annotated[int, Meta(ge=0)] = 0
    chosen: Array | None = None
    # Set in a `standing` request exactly when `DeliveryTraits.must_confirm` is. Older servers
    # refuse the field.
    follows_traits: bool = False
    # For a shard: the limiter of the whole buffer has let this call pass.
    admitted: bool = False


class Await(Request):
    """Makes a shard report, until the timeout, that a learner waits for the whole buffer.

    `seconds` is how long the learner has waited already. Under a limiter it sets `wants_items`,
    which lets one store pass if it is true. That store ends the wait. With `fills_in`, the caller
    is a worker that waits for items which lack a late field.
    """

    reason: Annotated[str, Meta(max_length=2000)]
    seconds: Annotated[float, Meta(ge=0, le=1e9)]
    wants_items: bool | None = None
    fills_in: bool = False


class Ride(Request):
    """Updates that are sent alone, because no sample follows to carry them."""

    riders: Riders


class Get(RowShape):
    """An id at which no valid window starts is refused, or with `skip_invalid` counted as stale."""

    ids: Ids
    fields: FieldNames | None = None
    coded_frames: FrameCoding = False
    skip_invalid: bool = False


class GetEpisodes(Request):
    ids: Ids
    fields: FieldNames | None = None
    coded_frames: FrameCoding = False


class Walk(Request):
    """Asks for the next page of ids, in the order of their episodes.

    The page continues after the id `last`, among the items whose id is at most `newest`.
    """

    limit: int = 1 << 16
    last: int = 0
    newest: int | None = None


class Delete(Request):
    ids: Ids


class ProposeSchema(Request):
    schema: FieldSpecs


class AddField(Request):
    """A name may be dotted. `default` is one item's value, or an array that broadcasts to it.

    With `check_only`, nothing changes.
    """

    name: FieldName
    dtype: str
    default: Leaf
    shape: Annotated[tuple[Annotated[int, Meta(ge=0)] | None, ...], Meta(max_length=MAX_AXES)] = ()
    check_only: bool = False


class TakeSnapshot(Request):
    """A tag goes into the name of the snapshot's file. Shards that are saved together share one.

    Without a tag, the snapshot replaces an earlier one that has the same `name`.
    """

    tag: Annotated[str, Meta(pattern=r"^[0-9a-f]{8}$", max_length=8)] | None = None
    name: str | None = None


class DeleteSnapshot(Request):
    name: str
    missing_ok: bool = False


class Restore(Request):
    """With `check_only`, nothing changes."""

    name: str | None = None
    check_only: bool = False


class Publish(Request):
    """With several servers, the first picks a version above `after`.

    The others are then given that one as `version`.
    """

    value: Tree
    after: Serial | None = None
    version: Serial | None = None


class Fetch(Request):
    newer_than: int = 0


class Report(Request):
    """A problem that only the client can see. A later one with the same `cause` replaces it."""

    cause: Annotated[str, Meta(max_length=100)]
    sentence: Annotated[str, Meta(min_length=1, max_length=MAX_SENTENCE)]


class TellMembers(Request):
    """Adds to what a shard knows of the others.

    It takes the replacement `proposal` only if that shard has had no other in the meantime.
    """

    members: Members
    proposal: Member | None = None


class Empty(Struct):
    pass


class Ridden(Struct, omit_defaults=True):
    problems: Problems = ()


class IdsReply(Struct, omit_defaults=True):
    ids: Array
    problems: Problems = ()
    # In an epoch, each run of this many ids is one group.
    group_size: int = 1


class Walked(Struct):
    """A page of ids. `marks` has flags for each, which say where episodes start and end.

    `size` counts the items up to `newest`. If it changes, the pages do not fit together.
    """

    ids: Array
    marks: Array
    newest: int
    size: int


class Fill(Struct, omit_defaults=True):
    """How many items a shard holds, and about how many more it has room for."""

    size: int
    room: int
    # Older servers send none of these. `at` is the shard's clock, in seconds since 1970.
    at: float | None = None
    inserted: int | None = None
    # Only in the reply to `fill`: the serials of the last `capacity` items that it was given, at
    # even intervals from the oldest to the newest.
    serials: tuple[int, ...] = ()


class ShardTemplate(Struct):
    """What makes a new shard like this one: the buffer's current options and schema.

    `inheritance` is for the new shard's server, which takes it as a further option.
    """

    options: dict[str, Any]
    schema: list[FieldSpec] | None
    inheritance: dict[str, Any]


class SeedOffset(Struct):
    """Numbers with which one client of a seeded buffer seeds a random generator of its own.

    No other client gets the same ones, and the same calls to a new buffer give them again.
    """

    numbers: list[int]


class ShardStats(Struct):
    """What a shard could give to one kind of sample."""

    size: int
    # Items or valid windows; those that can be drawn; their mass; and the least mass above 0.
    population: int
    drawable: int
    mass: float
    lightest: float
    # The buffer's options, or the request's where it has them.
    min_size: int
    beta: float
    replace: bool
    stratified: bool
    # Why none of the shard's items can be drawn, or what those that are not ready wait for.
    lack: str | None
    # The error to raise if the sample needs linked steps, and no shard that has items has any.
    unlinked: str | None
    # Only in the reply to `standing`: the next n ids that the shard would give, and a key for
    # each. With an ordered sampler the keys are the values of `DrawOrder.column`, in its dtype,
    # and mean nothing if that is null. With distinct draws by mass the least keys go first.
    upcoming: tuple[Array, Array] | None = None
    # Also only in that reply, which comes even from a shard that gives no rows.
    problems: Problems = ()


class History(Struct):
    """Lets a writer find out that items which were acknowledged to it are gone.

    `created_at` tells the buffer from an earlier one of its name. `revision` numbers this store.
    For each pair in `undone`, a restore took back the revisions between the two.
    """

    created_at: float
    revision: int
    undone: list[tuple[int, int]]


class Stored(Struct, omit_defaults=True):
    ids: Array
    cursors: Cursors | None = None
    # From a shard.
    fill: Fill | None = None
    # If the store has streams. Null from older servers.
    history: History | None = None
    # With `any_order`, if the items that were stored are not the first ones: a bool for each item.
    accepted: Array | None = None


class Goals(Struct):
    """A new goal for each of some rows, and the fields that depend on the goal."""

    rows: Array
    goals: Array
    reward: WirePath
    terminated: WirePath | None
    truncated: WirePath | None
    done: WirePath | None


class EpisodeRows(Struct):
    """The rows are whole episodes, one after another."""

    lengths: Array
    reward: WirePath | None
    # In place of `reward`, if that has an axis of agents: the reward, then the agents' end flags.
    by_agent: tuple[WirePath, ...] = ()


class Share(Struct):
    """The rows are one rank's share of a step.

    `part_rows` (int64) has the row numbers of each part in turn, and `part_sizes` how many each
    has. `total_tokens` is over all ranks, and null without `balance`.
    """

    part_rows: Array
    part_sizes: Array
    total_tokens: int | None


# The attributes of `Rows` that are arrays with one entry for each row, or null.
PER_ROW_ARRAYS = (
    *("ids", "weights", "probabilities", "priorities", "times_sampled"),
    *("discounts", "mask", "step_ids", "is_first"),
)


class Rows(Struct, omit_defaults=True):
    """A batch: the items' columns, and one value per row in each other array."""

    items: Tree
    ids: Array
    weights: Array
    probabilities: Array
    priorities: Array
    times_sampled: Array
    stale: int
    discounts: Array | None = None
    mask: Array | None = None
    step_ids: Array | None = None
    is_first: Array | None = None
    # For each name in `offsets`, a bool for each row and offset: whether that step is real.
    masks: Tree | None = None
    goals: Goals | None = None
    episodes: EpisodeRows | None = None
    # Problems with the buffer's roles. They count only if every shard gives them.
    warnings: tuple[str, ...] = ()
    problems: Problems = ()
    # Why the request's `riders` were dropped, if the journal could not take them.
    unsaved: str | None = None
    # From a shard: its statistics after the draw.
    standing: ShardStats | None = None
    # By name, the system columns that replies carry and that have no attribute above.
    system_columns: dict[str, Array] | None = None
    # For each of the buffer's late fields, a bool for each row: whether it lacks the field.
    missing: Tree | None = None
    # From `take`: the name of the lease.
    lease: str | None = None
    share: Share | None = None
    # From a shard whose draws remove items.
    fill: Fill | None = None

    def arrays(self) -> dict[str, Array]:
        """Every array with one entry for each row, by name, other than the items' columns."""
        named = {name: getattr(self, name) for name in PER_ROW_ARRAYS}
        present = {name: array for name, array in named.items() if array is not None}
        return present | (self.system_columns or {})

    def set_array(self, name: str, array: Array) -> None:
        if name in PER_ROW_ARRAYS:
            setattr(self, name, array)
        else:
            # A copy, because `msgspec.structs.replace` shares the dictionary between batches.
            self.system_columns = {**(self.system_columns or {}), name: array}


class Applied(Struct, omit_defaults=True):
    applied: int
    stale: int
    problems: Problems = ()
    # From a shard, after a delete.
    fill: Fill | None = None


class SchemaReply(Struct):
    schema: list[FieldSpec]


class AddedFields(Struct):
    """The requests that would add them to another buffer, oldest first."""

    fields: list[AddField]


class SnapshotEntry(Struct, omit_defaults=True):
    """A saved snapshot. `created_at` is in seconds since 1970."""

    name: str
    reason: str
    created_at: float
    file_bytes: int
    # The name of its file, if it was given a name of its own. Requests take either.
    file: str | None = None


class SnapshotList(Struct):
    snapshots: list[SnapshotEntry]


class Version(Struct):
    version: int


class Fetched(Struct):
    version: int
    value: Tree


class Shard(Struct, omit_defaults=True):
    """One of the parts of a buffer. `urls` and `boots` are their servers' when it was created.

    A shard that was made to replace another has the `generation` and `instance` of its `Member`.
    """

    group: str
    number: int
    urls: list[str]
    boots: list[str]
    generation: int = 0
    instance: str = ""


class DrawOrder(Struct, frozen=True):
    """The order in which an ordered sampler gives items.

    Items are sorted by `column`, the least value first unless `descending`. Items with equal
    values, or all items if `column` is null, are sorted by age: the least serial
    (`id & SERIAL_MASK`) first unless `newest_first`.

    `column` is a key of `Rows.arrays()`. To choose a batch across shards, sort the ids and keys
    of `ShardStats.upcoming` in this way, and ask each shard for as many as it has among the first
    n. To merge the replies, sort their rows in the same way. Rows have the values after the draw.
    """

    column: str | None = None
    descending: bool = False
    newest_first: bool = False


class DeliveryTraits(Struct, frozen=True):
    """How a buffer gives and takes items, so that clients need not know its rules by name.

    These never change during a buffer's life.
    """

    # Whether a draw can remove items. A client must then neither draw ahead nor drop a reply.
    consumes: bool
    # Whether a store into a full buffer waits for room, instead of evicting.
    blocks: bool
    # Whether random draws are in proportion to mass, and so have importance weights.
    by_mass: bool
    # Null if draws are random.
    order: DrawOrder | None
    # Whether a shard refuses a `standing` request without `follows_traits`. It does for samplers
    # that are newer than the first SDK, which would silently merge their rows by age.
    must_confirm: bool = False

    @property
    def random(self) -> bool:
        return self.order is None


# The samplers that the first SDK knows by name, and all that a server without traits can have.
FIRST_SAMPLERS: Mapping[str, DrawOrder | None] = {
    "uniform": None,
    "prioritized": None,
    "oldest": DrawOrder(),
    "newest": DrawOrder(newest_first=True),
    "highest_priority": DrawOrder("priorities", descending=True),
}


class Versions(Struct):
    """The spread of the items' versions.

    `counts` has pairs of a version and how many items have it, from the lowest version on. It is
    empty if there are very many versions or items.
    """

    lowest: int
    highest: int
    counts: list[tuple[int, int]]


class RolloutInfo(Struct):
    """Where a buffer's items stand. Without `group_by`, each item counts as a full group."""

    # Groups that lack members; full ones that lack a late field; and those that can be drawn.
    open_groups: int
    unscored_groups: int
    ready_groups: int
    # For each late field, by its dotted name: how many items lack it.
    missing: dict[str, int]
    # The slots that open groups hold for their other members.
    reserved: int
    # Of `take`, with or without `missing`.
    leases: int
    leased_items: int
    # The steps that are fixed and not committed, their items, and the newest committed step.
    steps: int
    step_items: int
    committed_step: int | None
    # Null without items, or without a version field.
    versions: Versions | None


class Info(Struct):
    """A buffer's state. Times are in seconds since 1970."""

    name: str
    size: int
    capacity: int
    config: dict[str, Any]
    schema: list[FieldSpec] | None
    memory_bytes: int
    raw_bytes: int
    stored_bytes: int
    compression_ratio: float
    inserted: int
    sampled: int
    evicted: int
    deleted: int
    consumed: int
    priority_updates: int
    stale_updates: int
    episodes: int
    episodes_ended: int
    recent_returns: list[float | None]
    recent_lengths: list[int]
    created_at: float
    loaded_saved_at: float | None
    last_snapshot: SnapshotEntry | None
    waiting: list[str]
    problems: list[str]
    end_flags: list[WirePath]
    # For a shard, `config` is the whole buffer's, and the rest is its own.
    shard: Shard | None
    # Null from older servers, and where `config` is empty because it could not be read.
    delivery: DeliveryTraits | None = None
    # Whether `coded_frames` may be "patches". Older servers refuse that.
    sends_patches: bool = False
    # Those of `problems` that are about calls, and not about the buffer's files or servers.
    suspect_calls: Problems = ()
    # How many drops there have been for each reason, and how many items they removed in all.
    dropped: dict[str, int] = {}
    dropped_items: int = 0
    # Null until the buffer has groups, late fields or `min_version`, or has had a lease or a step.
    rollouts: RolloutInfo | None = None
    disk_bytes: int = 0
    # The fields of `schema` that were added. A store may leave them out, or list them as missing.
    added_fields: tuple[WirePath, ...] = ()
    # From a shard, unless its server is older.
    members: Members | None = None
    # The SDK works these out for the whole buffer.
    replacements: list[Replacement] = []
    # How many items belong to no episode, and whether episodes have returns. Null if not known.
    stand_alone: int | None = None
    has_returns: bool | None = None
    # The server's clock, by which its other times are told.
    now: float | None = None

    def faults(self) -> list[str]:
        """The rest of `problems`."""
        suspect = {problem.sentence for problem in self.suspect_calls}
        return [sentence for sentence in self.problems if sentence not in suspect]

    def traits(self) -> DeliveryTraits:
        """`delivery`, or what an older server's `config` implies. `config` must not be empty."""
        return self.delivery or DeliveryTraits(
            consumes=bool(self.config["max_times_sampled"]),
            blocks=self.config["eviction"] == "block",
            by_mass=self.config["sampler"] == "prioritized",
            order=FIRST_SAMPLERS[self.config["sampler"]],
        )


class InfoList(Struct):
    """`boot` differs between servers, and between runs of one."""

    buffers: list[Info]
    boot: str


class Progress(Struct):
    """What a request is waiting for or doing; null if the server does not have it."""

    reason: str | None


class Size(Struct):
    size: int
