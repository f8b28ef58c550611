"""Groups, late fields, leases, steps and drops as plain Python, written from the manual.

A method raises the error that the real call must raise, and then changes nothing. Where the server
may choose, as a random sampler does, the method is given that choice and checks it.
"""

from collections import Counter
from dataclasses import dataclass, field

from replayhub import ConflictError, InvalidRequestError, WaitTimeoutError

ORDERS = {
    "oldest": lambda first: first.id,
    "newest": lambda first: -first.id,
    "highest_priority": lambda first: (-first.priority, first.id),
    "lowest_priority": lambda first: (first.priority, first.id),
    "least_sampled": lambda first: (first.times_sampled, first.id),
}


@dataclass(eq=False)
class Item:
    id: int
    # A late field that is not filled is None.
    values: dict
    priority: float
    times_sampled: int = 0
    # How often it came back from leases for each late field. None stands for plain leases.
    returns: Counter = field(default_factory=Counter)


@dataclass(eq=False)
class Group:
    """Without `group_by`, each item is a group of one, and its id is the key."""

    key: object
    started: float
    members: list = field(default_factory=list)

    @property
    def first(self):
        return self.members[0]

    def column(self, name):
        return [item.values[name] for item in self.members]


@dataclass
class Lease:
    missing: str | None
    items: list
    seconds: float
    renewed: float


def members(groups):
    return [item for group in groups for item in group.members]


class Model:
    def __init__(self, config, late):
        self.config, self.late, self.now = config, late, 0
        self.group_size = config.get("group_size", 1)
        self.blocks, self.most_draws = config["eviction"] == "block", config["max_times_sampled"]
        self.groups, self.leases, self.steps, self.committed = [], {}, {}, None
        self.counters = Counter()
        # Each has the key, and all the reasons that apply.
        self.drops = []

    def items(self):
        return {item.id: item for item in sorted(members(self.groups), key=lambda item: item.id)}

    def is_full(self, group):
        return len(group.members) == self.group_size

    def is_ready(self, group):
        return self.is_full(group) and not any(None in group.column(name) for name in self.late)

    def leased(self, missing):
        leases = [lease for lease in self.leases.values() if lease.missing == missing]
        return {item for lease in leases for item in lease.items}

    def fixed(self):
        return [group for groups in self.steps.values() for group in groups]

    def free_groups(self):
        held = self.leased(None) | set(members(self.fixed()))
        return [group for group in self.groups if group.first not in held]

    def ready_groups(self):
        return [group for group in self.free_groups() if self.is_ready(group)]

    def mass(self, group):
        return group.first.priority if self.config["sampler"] == "prioritized" else 1

    def reserved(self):
        return self.blocks * sum(self.group_size - len(group.members) for group in self.groups)

    def _remove(self, groups, counter):
        for group in groups:
            self.groups.remove(group)
            self.counters[counter] += len(group.members)

    def _is_stale(self, items):
        lowest, versions = self.config["min_version"], {item.values["version"] for item in items}
        return lowest is not None and any(version < lowest for version in versions - {None})

    def _reasons(self, group):
        config, full, ready = self.config, self.is_full(group), self.is_ready(group)
        equal = config.get("drop_if_equal")
        # Leased items are judged when they return.
        awaited = any(
            item.values[name] is None and item in self.leased(name)
            for item in group.members
            for name in self.late
        )
        returns = max(max(item.returns.values(), default=0) for item in group.members)
        applies = {
            "stale": full and not awaited and self._is_stale(group.members),
            "timeout": not ready and self.now - group.started > config.get("group_timeout", 1e9),
            "equal": ready and equal and len(set(group.column(equal))) == 1,
            "undeliverable": returns >= (config["max_deliveries"] or float("inf")),
        }
        return {reason for reason in applies if applies[reason]}

    def judge(self):
        """Every change ends with this."""
        for group in self.free_groups():
            if reasons := self._reasons(group):
                self.drops.append((group.key, reasons))
                self._remove([group], "dropped_items")

    def with_room(self, keys, *, partial, any_order, reserved_only):
        """The numbers of the rows that a store takes."""
        if not self.blocks:
            return list(range(len(keys)))
        most_groups = self.config["capacity"] // self.group_size
        places = Counter()
        for group in self.groups:
            places[group.key] += self.group_size - len(group.members)
        joined = len((+places).keys() & keys)
        room = 0 if reserved_only else most_groups - len(self.groups)
        rows, started = [], 0
        for row, key in enumerate(keys):
            if not places[key] and (started < room or not partial):
                places[key], started = self.group_size, started + 1
            if places[key]:
                places[key] -= 1
                rows.append(row)
            elif not any_order:
                break
        if started > most_groups:
            raise InvalidRequestError("it can never fit")
        if started + joined > most_groups:
            raise ConflictError("only its own members could make room")
        if started > room or not (rows or reserved_only):
            raise WaitTimeoutError("no room")
        return rows

    def store(self, items, kept_ids):
        """`kept_ids` are those that the server has afterwards, which shows a random eviction."""
        for item in items:
            self.counters["inserted"] += 1
            key = item.values["key"] if "group_by" in self.config else item.id
            if "group_by" not in self.config and self._is_stale([item]):
                # It never takes a slot, and so evicts nothing.
                self.drops.append((key, {"stale"}))
                self.counters["dropped_items"] += 1
                continue
            group = next((g for g in self.groups if g.key == key and not self.is_full(g)), None)
            if len(members(self.groups)) == self.config["capacity"]:
                others = [other for other in self.groups if other is not group]
                self._remove([self._victim(others, kept_ids)], "evicted")
            if group is None:
                self.groups.append(group := Group(key, self.now))
            group.members.append(item)
        self.judge()

    def resize(self, capacity, kept_ids):
        if self.config["eviction"] == "block" and len(self.items()) + self.reserved() > capacity:
            raise ConflictError("the items do not fit")
        self.config["capacity"] = capacity
        while len(self.items()) > capacity:
            self._remove([self._victim(self.groups, kept_ids)], "evicted")

    def _victim(self, groups, kept_ids):
        if order := ORDERS.get(self.config["eviction"]):
            return min(groups, key=lambda group: order(group.first))
        return next(group for group in groups if group.first.id not in kept_ids)

    def update(self, ids, columns):
        items = self.items()
        if "key" in columns and "group_by" in self.config:
            raise InvalidRequestError("a group's key cannot change")
        if any(item.id in ids for item in members(self.fixed())):
            raise ConflictError("it is fixed in a step")
        for name, column in columns.items():
            for item_id, value in zip(ids, column, strict=True):
                if item_id in items:
                    items[item_id].values[name] = value
        self.judge()
        return sum(item_id in items for item_id in ids)

    def delete(self, ids):
        groups = [g for g in self.groups if any(item.id in ids for item in g.members)]
        if set(groups) & set(self.fixed()):
            raise ConflictError("it is fixed in a step")
        self._remove(groups, "deleted")

    def clear(self):
        self._remove(list(self.groups), "deleted")
        self.leases, self.steps, self.committed = {}, {}, None

    def count_for_draw(self, n, *, partial=False, replace=False):
        """How many groups a draw gives."""
        drawable = sum(self.mass(group) > 0 for group in self.ready_groups())
        if not (replace or partial) and n * self.group_size > self.config["capacity"]:
            raise InvalidRequestError("it can never be served")
        if drawable < (1 if partial or replace else n):
            raise WaitTimeoutError("too few groups")
        return min(n, drawable) if partial else n

    def drawn(self, ids, count, *, replace=False, in_order=True):
        """The groups of those ids, which must be a possible draw."""
        drawable = {g.first.id: g for g in self.ready_groups() if self.mass(g) > 0}
        firsts = ids[:: self.group_size]
        assert len(firsts) == count
        assert drawable.keys() >= set(firsts), "a group was drawn that is not ready"
        assert replace or len(set(firsts)) == count
        groups = [drawable[first] for first in firsts]
        assert [item.id for item in members(groups)] == ids, "a group was split"
        if order := ORDERS.get(self.config["sampler"]):
            best = sorted(drawable.values(), key=lambda group: order(group.first))[:count]
            assert groups == best if in_order else set(groups) == set(best)
        return groups

    def count_draw(self, groups):
        for item in members(groups):
            item.times_sampled += 1
        used_up = [group for group in groups if group.first.times_sampled == self.most_draws]
        self._remove(used_up, "consumed")

    def check_holds(self, *, as_sample=False):
        if not (self.most_draws and (self.blocks or as_sample)):
            raise InvalidRequestError("the buffer must consume and block")

    def lacking(self, missing, n, *, partial):
        leased = self.leased(missing)
        items = [i for i in self.items().values() if i.values[missing] is None and i not in leased]
        if not partial and n > self.config["capacity"]:
            raise InvalidRequestError("it can never be served")
        if len(items) < (1 if partial else n):
            raise WaitTimeoutError("too few items lack it")
        return items[:n]

    def lease(self, name, missing, items, seconds):
        self.leases[name] = Lease(missing, items, seconds, self.now)

    def renew(self, names):
        for name in self.leases.keys() & names:
            self.leases[name].renewed = self.now
        return [name for name in names if name not in self.leases]

    def ack(self, name):
        if name not in self.leases:
            raise ConflictError("the lease has ended")
        if self.leases[name].missing:
            self._give_back(name)
        else:
            items = self.leases.pop(name).items
            self.count_draw([group for group in self.groups if group.first in items])
        self.judge()

    def release(self, name, *, unseen):
        if name in self.leases:
            self._give_back(name, counts=not unseen)
        self.judge()

    def _give_back(self, name, *, counts=True):
        lease = self.leases.pop(name)
        for item in lease.items:
            if counts and (lease.missing is None or item.values[lease.missing] is None):
                item.returns[lease.missing] += 1

    def pass_time(self, seconds):
        self.now += seconds
        for name, lease in list(self.leases.items()):
            if self.now - lease.renewed > lease.seconds:
                self._give_back(name)
        self.judge()

    def restart_clocks(self, now):
        self.now = now
        for group in self.groups:
            group.started = now
        self.renew(list(self.leases))

    def check_step(self, step, n):
        self.check_holds()
        if self.committed is not None and step <= self.committed:
            raise ConflictError("it is committed")
        if step in self.steps:
            if len(self.steps[step]) != n:
                raise ConflictError("it has another n")
        elif n * self.group_size > self.config["capacity"]:
            raise InvalidRequestError("it can never be served")
        elif (len(self.fixed()) + n) * self.group_size > self.config["capacity"]:
            raise ConflictError("it could never fill")
        else:
            self.count_for_draw(n)

    def commit(self, step):
        self.check_holds()
        self.committed = step if self.committed is None else max(step, self.committed)
        for number in [number for number in self.steps if number <= step]:
            self.count_draw(self.steps.pop(number))
        self.judge()

    def rollout_info(self):
        items = self.items().values()
        return {
            "open_groups": sum(not self.is_full(group) for group in self.groups),
            "unscored_groups": sum(self.is_full(g) and not self.is_ready(g) for g in self.groups),
            "ready_groups": len(self.ready_groups()),
            "missing": {name: sum(i.values[name] is None for i in items) for name in self.late},
            "reserved": self.reserved(),
            "leases": len(self.leases),
            "leased_items": sum(len(lease.items) for lease in self.leases.values()),
            "steps": len(self.steps),
            "step_items": len(members(self.fixed())),
            "committed_step": self.committed,
        }
