"""Finds linked steps that do not follow on: one's `next_obs` is not the next one's `obs`.

Observations that are normalised as they are stored differ a little at nearly every link. So a
difference is a *jump* only if it is large beside what one step changes, and jumps are a problem
only if they outnumber the small differences.
"""

import contextlib
import re
import time
from collections import Counter

import numpy as np

from replayhub.protocol.data.agents import agents_ended
from replayhub.protocol.data.dtypes import dtype_named, is_float
from replayhub.protocol.data.tree import Path, dotted
from replayhub.protocol.errors import StorageError, show
from replayhub.protocol.problems import Problem

from ..core import scratch
from ..core.change import ENDED
from ..core.contents import Contents
from ..core.kernels import Floats, Ints
from ..core.sampling.leaves import decoded

# One check reads at most this many links, fields and numbers of each side of the links.
_MOST_LINKS, _MOST_FIELDS, _MOST_NUMBERS = 2048, 16, 1 << 17
# Each takes three reads, for which the buffer's other calls wait.
_MOST_LINKS_ON_DISK = 64
# After this many checks in quick succession, there is one a second.
_BURST = 8
# A jump is above this share of the mean change in one step.
_JUMP = 0.5
_SPELLINGS = ("obs", "observation", "observations")
_OBSERVATIONS = (*_SPELLINGS, "state", "states", "pixels")
# What sets a later value's name apart: next_obs, new_obs, obs_next, s2, s_prime, s_ and so on.
_LATER = re.compile(r"^(next|new)_?|_?(next|new|prime|tp1|2|_)$")


class JumpFinder:
    def __init__(self) -> None:
        # Not the buffer's own, whose draws must not depend on when checks run.
        self._rng = np.random.default_rng(0)
        self._due = 0.0
        # `inserted`, when a check last saw every link.
        self._complete_at = -1
        # By field: its jumps, less its small differences.
        self._excess: Counter[Path] = Counter()
        self._problem: Problem | None = None
        # The ids on both sides of the newest jump that was found.
        self._example = np.zeros(2, np.int64)

    def current(self, contents: Contents) -> Problem | None:
        """A problem ends when its example is gone. A later check finds any that are left."""
        if self._problem and (contents.slots.find(self._example) < 0).any():
            self._problem, self._complete_at = None, -1
            self._example[:] = 0
            self._excess.clear()
        return self._problem

    def check(self, contents: Contents) -> Problem | None:
        if contents.counters.inserted != self._complete_at and (
            (now := time.monotonic()) >= self._due
        ):
            if contents.columns.layout.on_disk and _state_fields(contents)[0]:
                scratch.need_thread()
            self._due = max(self._due, now - _BURST) + 1
            self.current(contents)
            # The call itself may need none of the values that cannot be read.
            with contextlib.suppress(StorageError):
                self._search(contents)
        return self.current(contents) if self._problem else None

    def _search(self, contents: Contents) -> None:
        pairs, numbers = _state_fields(contents)
        used, links = contents.slots.high_water, contents.episodes.links
        count = min(_MOST_LINKS, max(_MOST_NUMBERS // max(numbers, 1), 2))
        if any(state in contents.columns.layout.wide for state, _ in pairs):
            count = min(count, _MOST_LINKS_ON_DISK)
        if used <= count or not pairs:
            self._complete_at = contents.counters.inserted
        slots = np.arange(used) if used <= count else self._rng.integers(used, size=count)
        slots = slots[(links.after[slots] != 0) & (links.flags[slots] & ENDED == 0)]
        if paths := contents.roles.agent_flags:
            # Padding may follow an agent's last state.
            flags = (contents.columns.take(path, slots) for path in paths)
            slots = slots[~agents_ended(flags).any(axis=1)]
        if not len(slots):
            return
        following = links.after[slots].astype(np.int64) - 1
        for state, after in pairs:
            differs, jumps = _compare(contents, state, after, slots, following)
            self._excess[state] += 2 * int(jumps.sum()) - int(differs.sum())
            if jumps.any() and self._excess[state] > 0:
                ids = contents.slots.ids[np.stack([slots[jumps], following[jumps]])]
                if ids[0].max() > self._example[0]:
                    self._example = ids[:, ids[0].argmax()].copy()
                    found = f"{int(jumps.sum()):,} of {len(slots):,}"
                    self._problem = self._describe(contents.name, state, after, found)

    def _describe(self, buffer: str, state: Path, after: Path, found: str) -> Problem:
        return Problem(
            "jumps",
            f"buffer {buffer!r} has linked steps that do not follow on: at {found} links that "
            f"were checked, a step's {show(dotted(after))} is not the next step's "
            f"{show(dotted(state))} (see the ids {self._example[0]} and {self._example[1]}). "
            "n_step, windows, hindsight and whole episodes read across these gaps; give a writer "
            "every step of one environment in order, and call end_episode() at each reset and "
            "before any step that you skip",
        )


def _state_fields(contents: Contents) -> tuple[list[tuple[Path, Path]], int]:
    """Each field of the state with its `next` field, and how many numbers those states have."""
    schema = contents.schema
    if schema is None:
        return [], 0
    fields, following, pairs = schema.fields, set(contents.roles.next), []
    for after in contents.roles.next:
        if after in schema.variable or after[-1] == "desired_goal":
            continue
        for state in _counterparts(after):
            if state in fields and state not in following:
                one, other = fields[state], fields[after]
                # Integers beside floats are in other units, such as pixels that were scaled.
                alike = is_float(dtype_named(one.dtype)) == is_float(dtype_named(other.dtype))
                if alike and one.shape == other.shape:
                    pairs.append((state, after))
                break
    # Other fields, such as a next action or a recurrent state, may differ for good reasons.
    pairs = [pair for pair in pairs if pair[0][0] in _OBSERVATIONS] or pairs
    chosen, numbers = [], 0
    for pair in pairs[:_MOST_FIELDS]:
        size = int(np.prod(fields[pair[0]].shape))
        if size and numbers + size <= 2 * _MOST_NUMBERS:
            chosen.append(pair)
            numbers += size
    return chosen, numbers


def _counterparts(after: Path) -> list[Path]:
    """The paths that the same value may have one step later, the likeliest first."""
    name, rest = str(after[0]), after[1:]
    if name == "next" and rest:
        return [rest]
    stem = _LATER.sub("", name, count=1)
    names = [stem, *(_SPELLINGS if stem in _SPELLINGS else ())]
    if not name.startswith("next_"):
        names += [usual for usual in _OBSERVATIONS if usual in name]
    return [(one, *rest) for one in names]


@np.errstate(all="ignore")
def _compare(
    contents: Contents, state: Path, after: Path, slots: Ints, following: Ints
) -> tuple[np.ndarray, np.ndarray]:
    """For each link: whether the two values differ, and whether that is a jump."""
    columns = contents.columns
    arrays = [
        decoded(columns, path, columns.take(path, where))
        for path, where in ((state, slots), (after, slots), (state, following))
    ]
    # What rounding alone changes is no difference.
    dtype = min((array.dtype for array in arrays), key=lambda dtype: dtype.itemsize)
    start, end, resumed = (
        array.astype(dtype, copy=False).astype(np.float64).reshape(len(slots), -1)
        for array in arrays
    )
    gaps = _distances(end, resumed)
    # A state's number has no scale. A sensor that is read twice differs at most links.
    if dtype.kind == "i" and start.shape[1] == 1 and 2 * np.count_nonzero(gaps) < len(gaps):
        return gaps > 0, gaps > 0
    return gaps > 0, gaps > _JUMP * _distances(start, end).mean()


def _distances(one: Floats, other: Floats) -> Floats:
    """Between rows. Numbers that are not finite are left out."""
    differences = np.abs(one - other)
    return np.asarray(differences.sum(axis=1, where=np.isfinite(differences)))
