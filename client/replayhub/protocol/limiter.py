"""The limiter across shards.

Each shard keeps the balance of its own stores and samples, and the buffer's is their sum. A call
takes a ticket in a line on the first shard that answers, and then reads every shard's balance. It
goes ahead if it would on one server, after the calls that are ahead of it, and leaves when done.
Each earlier call is thus in the line, in a balance or in both, however many clients there are.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from .limits import MAX_SHARDS
from .messages import Request

Side = Literal["store", "sample"]
_Count = Annotated[int, Meta(ge=0, le=2**62)]
_Real = Annotated[float, Meta(ge=-1e300, le=1e300)]

# After this long without a word, a ticket is taken to be a dead client's.
TICKET_SECONDS = 5.0
# Balances that nobody has used for this long say too little about a shard that is lost now.
KNOWN_SECONDS = 60.0


class ShardBalance(Struct, frozen=True, array_like=True):
    """A shard's part of the balance, at the time `at` of its server's run `boot`.

    Both are 0 in a client's guess. `ratio` is 0 without a limiter.
    """

    number: Annotated[int, Meta(ge=0, lt=MAX_SHARDS)]
    boot: _Count
    at: _Real
    ratio: _Real
    tolerance: _Real
    min_size: _Count
    balance: _Real
    size: _Count
    inserted: _Count
    sampled: _Count

    def is_like(self, other: "ShardBalance") -> bool:
        """Whether they have the same settings. A change of those starts the count again."""
        return (self.ratio, self.tolerance) == (other.ratio, other.tolerance)


class ReadBalance(Request):
    """A shard whose crash took back what `last` has counted goes on from that balance."""

    last: ShardBalance | None = None


class Ticket(Request):
    side: Side
    name: Annotated[str, Meta(max_length=64)]


class JoinLine(Ticket):
    """Takes or renews a ticket for at most `count` items. `known` has the caller's last balances.

    With `excess`, by which the caller found the balance past the tolerance, the request waits until
    that may be made up, and the shard reports `reason`. The caller has waited for `seconds` before.
    """

    count: _Count
    known: Annotated[tuple[ShardBalance, ...], Meta(max_length=MAX_SHARDS)] = ()
    excess: _Real = 0.0
    reason: Annotated[str, Meta(max_length=2000)] = ""
    seconds: Annotated[float, Meta(ge=0, le=1e9)] = 0.0


class LeaveLine(Ticket):
    """`used` says that the call went ahead."""

    used: bool = False


class Place(Struct):
    # The items of the earlier tickets.
    ahead: int
    own: ShardBalance
    # The newest balance of each shard that any client has told.
    known: list[ShardBalance]
    # Whether it is the first store in line, and a sample waits for more items.
    wanted: bool = False


def explain(
    balance: float,
    ratio: float,
    tolerance: float,
    min_size: int,
    inserted: int,
    sampled: int,
    *,
    sharded: bool = False,
) -> str:
    """Why one side waits, for a balance that is past the tolerance, with all that makes it up."""
    wanted, where = ("samples", "behind") if balance > 0 else ("inserts", "ahead")
    earned, target = ratio * (inserted - min_size), sampled + balance
    formula = f"{ratio:.12g} * ({inserted:,} - {min_size:,})"
    # Sums of floats differ in their last digits.
    if abs(left_out := earned - target) > 1e-5 + 1e-12 * abs(earned):
        since = "the limiter was last set" + " or a shard was lost" * sharded
        sign = "minus" if left_out > 0 else "plus"
        formula += f" = {_figure(earned)}, {sign} {_figure(abs(left_out))} from before {since}"
    off = _figure(abs(balance))
    return (
        f"the limiter waits for {wanted}: sampling is {off} item{'s' * (off != '1')} {where}, past "
        f"the tolerance of {_figure(tolerance)} ({sampled:,} sampled, and the target is "
        f"samples_per_insert * (inserted - min_size) = {formula} = {_figure(target)})"
    )


def _figure(number: float) -> str:
    # Adding 0 turns -0.0 into 0.0.
    return f"{round(number, 6) + 0:,.14g}"
