"""The command table. The server's routes, its OpenAPI page and both SDK backends read it."""

import enum
from dataclasses import KW_ONLY, dataclass
from typing import Any, Generic, Literal, TypeVar

from msgspec import Struct

from . import copying as c
from . import limiter
from . import messages as m
from . import rollouts as r
from .members import Members

_Request = TypeVar("_Request", bound=m.Request)
_Reply = TypeVar("_Reply", bound=Struct)


class Routing(enum.Enum):
    """How the SDK serves a command when it has several servers. Each is one function there."""

    # The SDK's own question to one shard. The whole buffer refuses it.
    ONE_SHARD = enum.auto()
    # It needs the whole buffer on one server.
    ONE_SERVER = enum.auto()
    # New rows go to the shards that have room.
    PLACE_ROWS = enum.auto()
    # The batch is split by the shards' masses, or by the sampler's order.
    SPLIT_DRAW = enum.auto()
    SPLIT_TAKE = enum.auto()
    # To the shards that gave the lease's rows. Only ACK_BY_LEASE waits for a lost shard.
    ACK_BY_LEASE = enum.auto()
    RELEASE_BY_LEASE = enum.auto()
    RENEW_BY_LEASE = enum.auto()
    # Each id goes to the shard that gave it. Only REPRIORITIZE_BY_ID skips a lost shard.
    REPRIORITIZE_BY_ID = enum.auto()
    REWRITE_BY_ID = enum.auto()
    REMOVE_BY_ID = enum.auto()
    READ_BY_ID = enum.auto()
    READ_EPISODES = enum.auto()
    # The shards that answer are asked, and each field of their replies is added up.
    SUM = enum.auto()
    # Every shard is asked, and their ids are merged.
    MERGE_BY_AGE = enum.auto()
    MERGE_SHUFFLED = enum.auto()
    MERGE_PAGES = enum.auto()
    # Every shard is asked, and their drops are merged by their clocks.
    MERGE_DROPS = enum.auto()
    # Every shard makes the change, once all of them answer.
    CHANGE_ALL = enum.auto()
    # Shard 0 decides, and the others follow it.
    FIRST_DECIDES = enum.auto()
    # Every shard checks the new field, and then every shard adds it.
    WIDEN_ALL = enum.auto()
    # The reply of the shard that has the most to list.
    LONGEST_LIST = enum.auto()
    # A set is one snapshot of each shard, matched by a shared tag.
    SAVE_SNAPSHOT_SET = enum.auto()
    LIST_SNAPSHOT_SETS = enum.auto()
    RESTORE_SNAPSHOT_SET = enum.auto()
    DELETE_SNAPSHOT_SET = enum.auto()
    # Every server holds a copy of a published value.
    WRITE_COPIES = enum.auto()
    READ_NEWEST_COPY = enum.auto()


# By collection and verb.
COMMANDS: "dict[tuple[str, str], Command[Any, Any]]" = {}


@dataclass(frozen=True, eq=False)
class Command(Generic[_Request, _Reply]):
    """Over HTTP it is `POST /v1/<collection>/{name}/<verb>`."""

    verb: str
    request: type[_Request]
    reply: type[_Reply]
    routing: Routing
    _: KW_ONLY
    collection: Literal["buffers", "published"] = "buffers"
    # Whether a read-only token may give it.
    read_only: bool = False
    # Whether it may wait for data or room, and so takes a timeout.
    waits: bool = False

    def __post_init__(self) -> None:
        COMMANDS[self.collection, self.verb] = self


STORE = Command("store", m.Store, m.Stored, Routing.PLACE_ROWS, waits=True)
SAMPLE = Command("sample", m.Sample, m.Rows, Routing.SPLIT_DRAW, waits=True)
UPDATE_PRIORITIES = Command(
    "update-priorities", m.UpdatePriorities, m.Applied, Routing.REPRIORITIZE_BY_ID
)
UPDATE = Command("update", m.Update, m.Applied, Routing.REWRITE_BY_ID)
DELETE = Command("delete", m.Delete, m.Applied, Routing.REMOVE_BY_ID)
APPLY_UPDATES = Command("ride", m.Ride, m.Ridden, Routing.ONE_SHARD)
REPORT = Command("report", m.Report, m.Empty, Routing.SUM)

GET = Command("get", m.Get, m.Rows, Routing.READ_BY_ID, read_only=True)
GET_EPISODES = Command("get-episodes", m.GetEpisodes, m.Rows, Routing.READ_EPISODES, read_only=True)
SIZE = Command("size", m.Request, m.Size, Routing.SUM, read_only=True)
IDS = Command("ids", m.Request, m.IdsReply, Routing.MERGE_BY_AGE, read_only=True)
EPISODE_STARTS = Command(
    "episode-starts", m.Request, m.IdsReply, Routing.MERGE_BY_AGE, read_only=True
)
EPOCH = Command("epoch", m.RowShape, m.IdsReply, Routing.MERGE_SHUFFLED)
WALK = Command("walk", m.Walk, m.Walked, Routing.MERGE_PAGES, read_only=True)

PROPOSE_SCHEMA = Command("schema", m.ProposeSchema, m.SchemaReply, Routing.FIRST_DECIDES)
ADD_FIELD = Command("add-field", m.AddField, m.Empty, Routing.WIDEN_ALL)
ADDED_FIELDS = Command(
    "added-fields", m.Request, m.AddedFields, Routing.LONGEST_LIST, read_only=True
)
CLEAR = Command("clear", m.Request, m.Empty, Routing.CHANGE_ALL)
SNAPSHOT = Command("snapshot", m.TakeSnapshot, m.SnapshotEntry, Routing.SAVE_SNAPSHOT_SET)
SNAPSHOTS = Command(
    "snapshots", m.Request, m.SnapshotList, Routing.LIST_SNAPSHOT_SETS, read_only=True
)
RESTORE = Command("restore", m.Restore, m.SnapshotEntry, Routing.RESTORE_SNAPSHOT_SET)
DELETE_SNAPSHOT = Command("delete-snapshot", m.DeleteSnapshot, m.Empty, Routing.DELETE_SNAPSHOT_SET)

TAKE = Command("take", r.Take, m.Rows, Routing.SPLIT_TAKE, waits=True)
ACK = Command("ack", r.Ack, r.Acked, Routing.ACK_BY_LEASE)
RELEASE = Command("release", r.Release, m.Empty, Routing.RELEASE_BY_LEASE)
RENEW = Command("renew", r.Renew, r.Renewed, Routing.RENEW_BY_LEASE)
TAKE_STEP = Command("take-step", r.TakeStep, m.Rows, Routing.ONE_SERVER, waits=True)
COMMIT_STEP = Command("commit-step", r.CommitStep, m.Empty, Routing.ONE_SERVER)
DROPPED = Command("dropped", r.ListDrops, r.Drops, Routing.MERGE_DROPS, read_only=True)

TAKE_STATS = Command("take-standing", r.Take, m.ShardStats, Routing.ONE_SHARD)
SHARD_STATS = Command("standing", m.Sample, m.ShardStats, Routing.ONE_SHARD)
SHOW_WAIT = Command("await", m.Await, m.Empty, Routing.ONE_SHARD, waits=True)
FILL = Command("fill", m.Request, m.Fill, Routing.ONE_SHARD, read_only=True)
READ_BALANCE = Command("balance", limiter.ReadBalance, limiter.ShardBalance, Routing.ONE_SHARD)
JOIN_LINE = Command("join-line", limiter.JoinLine, limiter.Place, Routing.ONE_SHARD, waits=True)
LEAVE_LINE = Command("leave-line", limiter.LeaveLine, m.Empty, Routing.ONE_SHARD)
MEMBERS = Command("members", m.Request, Members, Routing.ONE_SHARD, read_only=True)
TELL_MEMBERS = Command("tell-members", m.TellMembers, Members, Routing.ONE_SHARD)
SHARD_TEMPLATE = Command("template", m.Request, m.ShardTemplate, Routing.ONE_SHARD)
SEED_OFFSET = Command("ticket", m.Request, m.SeedOffset, Routing.ONE_SHARD)

OPEN_INSTANT = Command("open-instant", c.OpenInstant, c.Instant, Routing.ONE_SHARD, read_only=True)
READ_INSTANT = Command("read-instant", c.ReadInstant, c.Page, Routing.ONE_SHARD, read_only=True)
RENEW_INSTANT = Command("renew-instant", c.Keyed, m.Empty, Routing.ONE_SHARD, read_only=True)
CLOSE_INSTANT = Command("close-instant", c.Keyed, m.Empty, Routing.ONE_SHARD, read_only=True)
OPEN_DRAFT = Command("open-draft", c.OpenDraft, c.Draft, Routing.ONE_SHARD)
FILL_DRAFT = Command("fill-draft", c.FillDraft, m.Empty, Routing.ONE_SHARD)
RENEW_DRAFT = Command("renew-draft", c.Keyed, m.Empty, Routing.ONE_SHARD)
SEAL_DRAFT = Command("seal-draft", c.SealDraft, m.Empty, Routing.ONE_SHARD)
PUBLISH_DRAFT = Command("publish-draft", c.Keyed, m.Empty, Routing.ONE_SHARD)
DISCARD_DRAFT = Command("discard-draft", c.Keyed, m.Empty, Routing.ONE_SHARD)

PUBLISH = Command("publish", m.Publish, m.Version, Routing.WRITE_COPIES, collection="published")
FETCH = Command(
    "fetch",
    m.Fetch,
    m.Fetched,
    Routing.READ_NEWEST_COPY,
    collection="published",
    read_only=True,
    waits=True,
)
