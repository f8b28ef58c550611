"""Everything that reads a buffer's items: samples, gets and whole episodes."""

from collections.abc import Callable

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from replayhub.protocol import messages
from replayhub.protocol.bodies import LARGE_BYTES
from replayhub.protocol.data.arrays import pack, unpack_as
from replayhub.protocol.data.values import NO_ID
from replayhub.protocol.errors import ConflictError, InvalidRequestError, counted
from replayhub.protocol.limits import MAX_REPLY_BYTES

from .. import scratch
from ..change import Change
from ..contents import Contents
from ..episodes.windows import Window
from ..kernels import Ints, is_last
from ..policies import randomness
from ..policies.samplers import Draw, Sampler, unweighted
from ..rollouts.report import describe_the_rest, unit_of
from ..rollouts.tracker import Tracker
from . import costs
from .queries import (
    Query,
    check_reply,
    query_for_get,
    query_for_shape,
    query_of,
    require_links_usable,
)
from .returns import episode_rows
from .shaping import Shaper, goals, whole_episodes

# `get_episodes` stops after the episode that takes its reply past this.
_EPISODES_REPLY_BYTES = 16 << 20
_BYTES_PER_SLOT = 32
_SINGLE_STEPS = messages.RowShape().shape_options()


class PlannedSample(Struct):
    """The arrays of `change` and `rows` stay as they are until `release` is called, if ever.

    It is None if they are too large to be used again.
    """

    change: Change
    rows: messages.Rows
    release: Callable[[], None] | None


class Reader:
    """It changes nothing itself, and returns the effects of a draw as a Change."""

    def __init__(self, contents: Contents, seed: int) -> None:
        self._contents = contents
        self._sampling = randomness.RandomSequence(seed, randomness.SAMPLING)
        self._shuffling = randomness.RandomSequence(seed, randomness.EPOCHS)

    def query(self, request: messages.Sample, reply_limit: int = MAX_REPLY_BYTES) -> Query:
        contents = self._contents
        query = query_of(request, contents, reply_limit)
        needs_links = query.multi_step_option or query.window
        if needs_links and not contents.config.shard and (refusal := self._why_unlinked(query)):
            raise InvalidRequestError(refusal)
        if needs_links and (contents.holds.leases or contents.holds.steps):
            raise ConflictError(
                f"stride cannot work while buffer {contents.name!r} has leases or uncommitted steps"
            )
        if request.chosen is not None:
            scratch.need(8 * request.chosen.data.nbytes)
            ids = unpack_as(request.chosen, "int64", "chosen")
            by_mass = contents.config.shard and contents.delivery.traits.by_mass
            if not by_mass or ids.shape != (request.n,) or not is_last(ids).all():
                raise InvalidRequestError("chosen is for a prioritized shard, and n distinct ids")
            query.options.chosen = contents.slots.find(ids)
        return query

    def shaped_query(self, shape: messages.RowShape, reply_limit: int) -> Query | None:
        """For `get` or `epoch`. None if they ask for single steps as they are stored."""
        if shape.shape_options() == _SINGLE_STEPS:
            return None
        query = query_for_shape(self._contents, shape, reply_limit)
        if not self._contents.config.shard and (refusal := self._why_unlinked(query)):
            raise InvalidRequestError(refusal)
        return query

    def _why_unlinked(self, query: Query) -> str | None:
        contents = self._contents
        option = query.multi_step_option or (query.window and f"stride={query.window.stride}")
        if not (option and contents.slots.size) or contents.episodes.links.in_streams:
            return None
        return (
            f"{option} needs linked steps, but the items of buffer {contents.name!r} stand alone: "
            "store them with writer() or add_episode(), not with add() or extend()"
        )

    def _sampler(self, query: Query) -> Sampler:
        contents = self._contents
        if query.window is None:
            return contents.sampler
        return contents.delivery.sampler(contents.slots, contents.episodes, query.window)

    def lacks_items(self, query: Query) -> str | None:
        """Why there are too few items to draw `query` now, or None if there are enough."""
        if query.window is not None:
            costs.need_to_index(self._contents, query)
        contents, reason = self._contents, self._lacks_items(query)
        if reason and contents.tracker:
            reason += describe_the_rest(contents.tracker, contents.holds, contents.counters)
        if reason and contents.config.max_bytes and contents.counters.evicted:
            most = contents.config.max_bytes
            reason += (
                f"; it takes {contents.stored_bytes:,} bytes, and evicts past max_bytes={most:,}"
            )
        return reason

    def _lacks_items(self, query: Query) -> str | None:
        contents, wanted = self._contents, query.options
        size, needed = contents.slots.size, 1 if wanted.replace else wanted.n
        # A shard's min_size is that of the whole buffer, which its client checks.
        if size < (min_size := 1 if contents.config.shard else contents.config.min_size):
            # A batch that needs as many would wait without it too.
            if min_size > needed * query.group_size:
                return f"it holds {counted(size, 'item')} and min_size is {min_size:,}"
            if not size:
                return "it is empty"
        sampler, chosen = self._sampler(query), wanted.chosen
        if (
            chosen is not None
            and not ((chosen >= 0) & (sampler.population.masses.masses[chosen] > 0)).all()
        ):
            return "some of the chosen items cannot be drawn any more"
        drawable = sampler.drawable()
        if (tracker := contents.tracker) and (query.window or query.multi_step_option):
            # Linked steps are read without asking the tracker.
            if tracker.must_drop:
                return "its stale items could not be dropped yet"
        elif tracker and drawable < needed:
            return _lacks_ready(tracker, drawable, needed)
        if drawable >= needed:
            return None
        count, things = size, counted(size, "item")
        if query.window is not None:
            count = sampler.population.size
            if not count:
                return f"it holds {things}, but no {_describe(query, count)}"
            things = f"{count:,} {_describe(query, count)}"
        if not drawable:
            each = ", all" if count > 1 else ""
            return f"it holds {things}{each} with a priority of 0, so none can be drawn"
        some = "" if drawable == count else f", {drawable:,} of them with a priority above 0,"
        return f"it holds {things}{some} and the batch needs {wanted.n:,} distinct ones"

    def shard_stats(self, query: Query, *, upcoming: bool = False) -> messages.ShardStats:
        """What this shard could give to `query`. With `upcoming`, also its next items."""
        if upcoming:
            costs.need_to_list(self._contents, query)
        contents, options, sampler = self._contents, query.options, self._sampler(query)
        population, traits = sampler.population, contents.delivery.traits
        if upcoming and traits.must_confirm and not query.request.follows_traits:
            raise InvalidRequestError(
                f"this client cannot merge the shards of buffer {contents.name!r}, because it does "
                f"not know {contents.delivery.sampler_option}; upgrade the replayhub package"
            )
        drawable, by_mass = sampler.drawable(), traits.by_mass
        weighs = by_mass and options.normalize == "buffer"
        stats = messages.ShardStats(
            size=contents.slots.size,
            population=int(population.size),
            drawable=int(drawable),
            mass=float(population.masses.total if by_mass else drawable),
            lightest=population.lightest.first_key(default=1.0) if weighs else 1.0,
            min_size=contents.config.min_size,
            beta=options.beta,
            replace=options.replace,
            stratified=by_mass and options.stratified,
            lack=self._shard_lack(query, drawable),
            unlinked=self._why_unlinked(query),
        )
        if upcoming and traits.order is not None:
            slots = sampler.draw(options, np.empty(0)).slots
            keys = contents.slots.column(traits.order.column or "priorities")[slots]
            stats.upcoming = pack(contents.slots.ids[slots]), pack(keys)
        elif upcoming and by_mass and not options.replace:
            shard = contents.config.shard
            rng = np.random.default_rng([query.request.race, shard.number if shard else 0])
            slots, keys = population.masses.locate_with_keys(min(options.n, drawable), rng)
            stats.upcoming = pack(contents.slots.ids[slots]), pack(keys)
        return stats

    def _shard_lack(self, query: Query, drawable: int) -> str | None:
        contents, tracker = self._contents, self._contents.tracker
        if tracker and tracker.ready.size < contents.slots.size:
            rest = describe_the_rest(tracker, contents.holds, contents.counters)
            return f"it has {counted(tracker.ready.size, 'ready item')}{rest}"
        return None if drawable or not contents.slots.size else self._lacks_items(query)

    def plan_sample(self, query: Query, *, row_views: bool = False) -> PlannedSample:
        """With `row_views`, the reply may hold `RowView`s, unless it must be kept for a retry."""
        contents, request = self._contents, query.request
        counters, n, hindsight = contents.counters, request.n, request.hindsight
        row_views &= not contents.delivery.traits.consumes
        shaper: Shaper | None = query.shapers.get(row_views)
        if shaper is None or shaper.in_use or query.multi_step_option or query.window:
            costs.need_to_sample(contents, query)
        else:
            scratch.need(shaper.nbytes)
        noise = self._sampling.read(counters.draws, 4 * n if hindsight else 2 * n)
        draw = self._sampler(query).draw(query.options, noise[: 2 * n] if hindsight else noise)
        if query.group_size > 1:
            draw = self._whole_groups(draw)
        if request.whole_episodes:
            # Each episode is walked once, however often it was drawn.
            distinct, which = np.unique(draw.slots, return_inverse=True)
            lengths = contents.episodes.links.remaining(distinct)[which]
            self._check_reply(query, int(lengths.sum()))
            draw = whole_episodes(contents.episodes.links, draw, lengths)
            shaper = Shaper(contents, query, len(draw.slots), row_views=row_views)
        elif shaper is None or shaper.in_use:
            shaper = Shaper(contents, query, len(draw.slots), row_views=row_views)
            # Larger arrays are sent without being copied, so they outlive the encoding.
            if shaper.nbytes < LARGE_BYTES:
                if row_views not in query.shapers:
                    contents.prepared.charge(len(query.paths), shaper.nbytes)
                query.shapers[row_views] = shaper
        rows, steps = shaper.shape(draw)
        if request.whole_episodes:
            rows.episodes = episode_rows(lengths, contents.roles)
        if hindsight is not None:
            rows.goals = goals(contents, hindsight, draw.slots, noise[2 * n :])
        change = contents.delivery.plan_draw(draw.slots, shaper.system, counters, steps, len(noise))
        if change.persistent:
            costs.need_to_keep(rows)
        return PlannedSample(change, rows, shaper.release if shaper.nbytes < LARGE_BYTES else None)

    def draw(self, query: Query) -> tuple[Draw, int]:
        """The rows of a sample of single steps, and how many random numbers they took."""
        costs.need_to_list(self._contents, query)
        noise = self._sampling.read(self._contents.counters.draws, 2 * query.options.n)
        draw = self._contents.sampler.draw(query.options, noise)
        return self._whole_groups(draw) if query.group_size > 1 else draw, len(noise)

    def _whole_groups(self, firsts: Draw) -> Draw:
        assert self._contents.tracker is not None
        groups = self._contents.tracker.groups
        scratch.need(32 * len(firsts.slots) * groups.size)
        probabilities, weights = firsts.probabilities, firsts.weights
        members = groups.members(firsts.slots)
        return Draw(members, probabilities.repeat(groups.size), weights.repeat(groups.size))

    def read(self, query: Query, draw: Draw, *, as_drawn: bool = False) -> messages.Rows:
        """With `as_drawn`, the system columns have the values that a draw would leave."""
        contents = self._contents
        self._check_reply(query, len(draw.slots))
        shaper = Shaper(contents, query, len(draw.slots), row_views=False)
        rows = shaper.shape(draw)[0]
        if as_drawn:
            contents.delivery.plan_draw(draw.slots, shaper.system, contents.counters, 0, 0)
        return rows

    def need_for_every_slot(self) -> None:
        """For a call that picks or sorts the ids of the whole buffer."""
        count = self._contents.slots.high_water
        scratch.need(_BYTES_PER_SLOT * count, count)

    def plan_epoch(self, window: Window | None = None) -> tuple[Change, Ints]:
        """The items that can be drawn, group by group, or those at which `window` can start."""
        self.need_for_every_slot()
        counters, slots, tracker = (
            self._contents.counters,
            self._contents.slots,
            self._contents.tracker,
        )
        ids = (tracker.ready if tracker else slots).live_ids()
        if window is not None:
            ids = ids[self._contents.episodes.window_starts(window).members[slots.find(ids)]]
        randomness.shuffle(ids, self._shuffling.read(counters.epochs, len(ids)))
        change = Change(replace(counters, epochs=counters.epochs + len(ids)), persistent=False)
        return change, slots.ids[tracker.groups.members(slots.find(ids))] if tracker else ids

    def get(
        self,
        ids: Ints,
        fields: messages.FieldNames | None = None,
        *,
        coded_frames: messages.FrameCoding = False,
        reply_limit: int = MAX_REPLY_BYTES,
    ) -> messages.Rows:
        slots = self._contents.slots.find(ids[ids != NO_ID])
        live = slots[slots >= 0]
        query = query_for_get(self._contents, fields, coded_frames, reply_limit)
        rows = self.read(query, unweighted(live))
        rows.stale = len(slots) - len(live)
        return rows

    def get_shaped(self, ids: Ints, query: Query, *, skip_invalid: bool) -> messages.Rows:
        slots = self._contents.slots.find(ids[ids != NO_ID])
        live = slots[slots >= 0]
        self._check_reply(query, len(live))
        if query.window is not None:
            live = self._valid_starts(live, query.window, skip_invalid=skip_invalid)
        shaper = Shaper(self._contents, query, len(live), row_views=False)
        rows = shaper.shape(unweighted(live))[0]
        rows.stale = len(slots) - len(live)
        return rows

    def _valid_starts(self, slots: Ints, window: Window, *, skip_invalid: bool) -> Ints:
        """Without the window's index, which would take a pass over the buffer to build."""
        contents, links = self._contents, self._contents.episodes.links
        length, stride, cross_episodes = window
        real = links.walk(slots, length, cross_episodes=cross_episodes) >= 0
        valid = real[:, -1]
        if stride > 1:
            valid = valid & (links.flags[slots] != 0) & (links.numbers[slots] % stride == 1)
        if skip_invalid or valid.all():
            return slots[valid]
        row = int(valid.argmin())
        why = f"it is not a multiple of stride={stride} steps into an episode; leave out stride"
        if not real[row, -1]:
            why = (
                f"its window has only {np.count_nonzero(real[row])} of {length} steps; "
                "pass pad=True to fill the rest with zeros"
            )
        raise InvalidRequestError(
            f"no valid window starts at id {contents.slots.ids[slots[row]]} of buffer "
            f"{contents.name!r}: {why}"
        )

    def episode_starts(self) -> Ints:
        """The id of the first step of each whole episode, oldest first."""
        contents, whole = self._contents, self._contents.episodes.whole
        contents.delivery.require("multi_step", "episodes()", contents.name)
        require_links_usable(contents, "episodes()")
        self.need_for_every_slot()
        return np.sort(whole.ids[np.flatnonzero(whole.members[: whole.high_water])])

    def get_episodes(
        self,
        starts: Ints,
        fields: messages.FieldNames | None,
        *,
        coded_frames: messages.FrameCoding = False,
        reply_limit: int = MAX_REPLY_BYTES,
    ) -> messages.Rows:
        """The first few of these episodes. One that is no longer whole has a length of 0."""
        contents, links = self._contents, self._contents.episodes.links
        query = query_for_get(contents, fields, coded_frames, reply_limit)
        costs.need_to_find_episodes(contents, len(starts))
        if not is_last(starts).all():
            raise InvalidRequestError("the ids of the episodes to get must be distinct")
        slots = contents.slots.find(starts)
        whole = (slots >= 0) & contents.episodes.whole.members[slots]
        lengths = np.zeros(len(slots), np.int64)
        lengths[whole] = links.remaining(slots[whole])
        count = _episodes_to_send(lengths.cumsum() * query.row_bytes, reply_limit)
        if contents.schema and contents.schema.variable:
            count = self._within_reply(slots[:count], lengths[:count], query)
        self._check_reply(query, int(lengths[:count].sum()))
        draw = whole_episodes(links, unweighted(slots[:count]), lengths[:count])
        rows = Shaper(contents, query, len(draw.slots), row_views=False).shape(draw)[0]
        rows.episodes = episode_rows(lengths[:count], contents.roles)
        return rows

    def _within_reply(self, starts: Ints, lengths: Ints, query: Query) -> int:
        """How many of these episodes to send, by their values of variable length."""
        contents = self._contents
        scratch.need(int(lengths.sum()) * 32 * (1 + contents.columns.layout.references))
        sizes = contents.columns.estimate_bytes(
            contents.episodes.links.chains(starts, lengths), query.paths
        )
        totals = np.concatenate([[0], sizes.cumsum()])[lengths.cumsum()]
        return _episodes_to_send(totals, query.reply_limit)

    def _check_reply(self, query: Query, rows: int) -> None:
        if self._contents.schema is not None:
            check_reply(query, rows)
            costs.need_to_read(self._contents, query, rows)


def _episodes_to_send(totals: Ints, reply_limit: int) -> int:
    """`totals` are the bytes up to each episode's end. A first that is too large fails later."""
    enough = int(totals.searchsorted(_EPISODES_REPLY_BYTES)) + 1
    return max(min(enough, int(totals.searchsorted(reply_limit, "right"))), 1)


def _lacks_ready(tracker: Tracker, drawable: int, needed: int) -> str:
    ready = counted(tracker.ready.size, f"ready {unit_of(tracker)}")
    some = "" if drawable == tracker.ready.size else f", {drawable:,} with a priority above 0,"
    return f"it has {ready}{some} and needs {needed:,}"


def _describe(query: Query, count: int) -> str:
    assert query.window is not None
    length, stride, cross_episodes = query.window
    plural, verb = ("", "starts") if count == 1 else ("s", "start")
    if not length:
        return f"whole episode{plural}"
    windows = f"window{plural}" + (f" of {length} consecutive steps" if length > 1 else "")
    within = " of one episode" if length > 1 and not cross_episodes else ""
    start = f" that {verb} at a multiple of {stride} steps into an episode" if stride > 1 else ""
    return windows + within + start
