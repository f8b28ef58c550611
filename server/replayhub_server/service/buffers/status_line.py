"""The sentence that says how a buffer is doing, and the warnings that go with it."""

import math
from typing import NamedTuple

from ...core.contents import Contents
from ...monitoring.activity import Activity, clock
from ...monitoring.priorities import draw_spread
from ...monitoring.rate import WINDOW_SECONDS, Rate
from ...monitoring.reports import State
from ...monitoring.words import duration
from .info import list_problems
from .lifecycle import BufferLifecycle
from .waits import who_waits


class StatusLine(NamedTuple):
    state: State
    sentence: str
    warnings: list[str]
    # The id of the item that a warning names.
    item: str | None = None


def status_line(lifecycle: BufferLifecycle) -> StatusLine:
    service = lifecycle.service
    if service.pause:
        return StatusLine("waiting", _sentence(f"every call waits, as {service.pause.reason}"), [])
    problems = list_problems(lifecycle)
    if service.loaded is None or service.journal.failure:
        return StatusLine("problem", _sentence(problems[0]), problems)
    contents, waits = service.loaded.contents, who_waits(service)
    collapse, item = _collapse(contents)
    warnings = [*filter(None, (collapse, _faulty_returns(contents))), *problems]
    # They are the likely reason for a wait.
    if waits and (drops := service.problem_log.drop_run.problem):
        warnings.sort(key=lambda warning: warning != drops.sentence)
    state: State
    if waits:
        state, sentence, link = "waiting", "; and ".join(waits), "also,"
    else:
        state, traffic = _traffic(service.activity)
        where = " here" if contents.config.shard else ""
        sentence, link = f"nobody is waiting{where}: {traffic}", "but"
    if not warnings:
        return StatusLine(state, _sentence(sentence), [])
    sentence = f"{_sentence(sentence)} {_sentence(f'{link} {warnings[0]}')}"
    return StatusLine(state if waits else "problem", sentence, warnings, item)


def _sentence(clause: str) -> str:
    return clause[0].upper() + clause[1:] + ("" if clause.endswith("?") else ".")


def _traffic(activity: Activity) -> tuple[State, str]:
    now = clock()
    never = "yet"
    if activity.origin != "creation":
        never = f"since the {activity.origin} {duration(now - activity.began_at)} ago"

    def describe(rate: Rate, going: str, stopped: str) -> str:
        silence = now - rate.at
        if silence < WINDOW_SECONDS:
            return going
        if rate.is_going(now):
            return f"{going} in bursts, the last {duration(silence)} ago"
        return f"{stopped} for {duration(silence)}" if rate.total else f"{stopped} {never}"

    stores = describe(activity.stores, "items are arriving", "no item has arrived")
    samples = describe(activity.samples, "batches are being drawn", "no batch has been drawn")
    reading = now - activity.read_at < WINDOW_SECONDS
    if reading and not activity.samples.is_going(now):
        samples = "items are being read by id"
    active = reading or activity.stores.is_going(now) or activity.samples.is_going(now)
    return "active" if active else "idle", f"{stores}, and {samples}"


def _collapse(contents: Contents) -> tuple[str | None, str | None]:
    """The warning, and the id that it names."""
    population = contents.sampler.population
    spread = draw_spread(population) if contents.delivery.traits.by_mass else None
    if spread is None or not spread.collapsed:
        return None, None
    item, share = str(population.ids[spread.likeliest]), spread.probability
    percent = "over 99" if share > 0.99 else f"{100 * share:.2g}"
    grouped, whose = contents.config.group_by, "this shard's" if contents.config.shard else "the"
    warning = (
        f"the priorities have collapsed: {'the group of ' if grouped else ''}item {item} has "
        f"{percent}% of {whose} probability, and the effective sample size is "
        f"{spread.effective_size:,.0f} of {population.size:,} {'groups' if grouped else 'items'}"
    )
    return warning, item


def _faulty_returns(contents: Contents) -> str | None:
    # A copy, since a call in a thread may add to it.
    recent = tuple(contents.episodes.recent)
    faulty = sum(not math.isfinite(episode.total_reward or 0) for episode in recent)
    if not faulty:
        return None
    which = f"{faulty} of the last {len(recent)} episodes" if recent[1:] else "the last episode"
    return f"the return of {which} is NaN or infinite"
