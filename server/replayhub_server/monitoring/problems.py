"""The calls to one buffer that worked, but very likely did not do what was meant.

Each `check_*` method returns what its caller should hear, and keeps that for `info()`. Nothing
here is saved, and a buffer starts afresh when it is cleared or restored.
"""

from typing import TypeVar

from replayhub.protocol import messages
from replayhub.protocol.problems import ENDLESS, STAND_ALONE, Problem, Problems, stand_alone

from ..core.buffer import Buffer
from ..core.contents import Contents
from ..core.kernels import Ints
from ..core.sampling.queries import Query
from .agent_flags import AgentFlagCheck
from .drop_run import DropRun
from .jumps import JumpFinder
from .stale_ids import StaleRun, narrowing
from .words import printable

_Value = TypeVar("_Value")
# Of the problems that clients report, and of the learners whose updates had one.
_MOST_KEPT = 32
# An id that went through a float32 has none of these bits set.
_LOW_BITS = 0xFFFF


class ProblemLog:
    def __init__(self, *, new: bool = True) -> None:
        """A buffer is not `new` if clients may hold ids from before a restart, restore or clear."""
        self._found: dict[str, Problem] = {}
        self._reported: dict[str, Problem] = {}
        self._by_channel: dict[str, Problems] = {}
        self._jumps, self._stale_run = JumpFinder(), StaleRun(new=new)
        self._agent_flags = AgentFlagCheck()
        self.drop_run = DropRun(new=new)

    def current(self, buffer: Buffer) -> list[Problem]:
        """Without those that have been cured."""
        contents = buffer.contents
        self.drop_run.check(buffer)
        if contents.counters.episodes_ended:
            self._found.pop(ENDLESS, None)
        if STAND_ALONE in self._found and not self._check_stand_alone(contents):
            del self._found[STAND_ALONE]
        ongoing = (
            self._jumps.current(contents),
            self._agent_flags.current(contents),
            self._stale_run.problem,
            self.drop_run.problem,
        )
        return [*self._found.values(), *filter(None, ongoing), *self._reported.values()]

    def report(self, request: messages.Report) -> None:
        """Keep a problem that only a client could see."""
        cause = f"reported:{request.cause}"
        _keep(self._reported, cause, Problem(cause, printable(request.sentence)))

    def check_episodes(self, contents: Contents) -> Problems:
        """For a call that reads linked steps."""
        problems, jump = self._check_stand_alone(contents), self._jumps.check(contents)
        if agent_flag := self._agent_flags.check(contents):
            problems = (*problems, agent_flag)
        return (*problems, jump) if jump else problems

    def _check_stand_alone(self, contents: Contents) -> Problems:
        count = contents.slots.size - contents.episodes.links.in_streams
        if not count:
            return ()
        known = self._found.get(STAND_ALONE)
        if known is None or known.count != count:
            known = self._found[STAND_ALONE] = stand_alone(contents.name, count)
        return (known,)

    def check_query(self, contents: Contents, query: Query) -> Problems:
        if query.multi_step_option:
            return self.check_episodes(contents)
        return self._check_stand_alone(contents) if query.window else ()

    def check_sample(self, contents: Contents, query: Query, rows: messages.Rows) -> None:
        """Adds what it finds to `rows`."""
        request = query.request
        if query.multi_step_option or query.window or request.gamma is not None:
            rows.problems = self.check_query(contents, query)
            if missing := _missing_roles(contents, query):
                self._found.update((problem.cause, problem) for problem in missing)
                rows.warnings = tuple(problem.sentence for problem in missing)
        if self._by_channel:
            rows.problems += self.of_updates(request.riders)

    def check_ids(self, contents: Contents, ids: Ints, live: int, stale: int) -> Problems:
        """For any call that names items, of which `live` were found and `stale` were not."""
        # Rounded ids can all name one live item, so they need not be stale.
        if not ids.size or (stale < live and ids.item(0) & _LOW_BITS):
            return ()
        if (problem := narrowing(contents, ids.reshape(-1), stale)) is None:
            return ()
        self._found[problem.cause] = problem
        return (problem,)

    def check_update(
        self, contents: Contents, ids: Ints, result: messages.Applied, channel: str | None = None
    ) -> None:
        """Adds what it finds to `result`. A numbered update gives its `channel`."""
        live, stale = result.applied, result.stale
        problems = self.check_ids(contents, ids, live, stale)
        if not problems and (run := self._stale_run.check(contents, live, stale)):
            problems = (run,)
        if problems:
            result.problems = problems
            if channel is not None:
                _keep(self._by_channel, channel, problems)

    def of_updates(self, updates: messages.Riders) -> Problems:
        """A learner may drop the reply that first told it, and then sends these updates again."""
        return self._by_channel.get(updates[0].channel, ()) if updates else ()


def _keep(kept: dict[str, _Value], key: str, value: _Value) -> None:
    kept[key] = value
    if len(kept) > _MOST_KEPT:
        del kept[next(iter(kept))]


def _missing_roles(contents: Contents, query: Query) -> list[Problem]:
    name, roles, request, missing = contents.name, contents.roles, query.request, []
    needs_ends = query.multi_step_option or request.gamma is not None
    if needs_ends and not roles.flags and not contents.counters.episodes_ended:
        sentence = (
            f"buffer {name!r} has no field terminated, truncated or done, and has seen no "
            "end_episode(), so each writer's steps count as one endless episode; name other "
            "flags with roles= when you create it"
        )
        missing.append(Problem(ENDLESS, sentence))
    fields = contents.schema.fields if contents.schema else ()
    if request.gamma is not None and roles.terminated is None and ("is_terminal",) in fields:
        sentence = (
            f"buffer {name!r} has a field is_terminal but none named terminated, so no discount "
            'is 0; give roles={"terminated": "is_terminal", "truncated": "is_last"} when you '
            "create it"
        )
        missing.append(Problem("no-terminated", sentence))
    if not roles.next and (request.n_step or 1) > 1:
        sentence = (
            f"buffer {name!r} has no field next or next_*, so n_step moves no state on to "
            'the last step; name others with roles={"next": [...]} when you create it'
        )
        missing.append(Problem("no-next", sentence))
    return missing
