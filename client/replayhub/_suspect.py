"""Arguments that are allowed, but do less than they seem to."""

from collections.abc import Callable, Mapping
from typing import Any

from ._backends.base import BufferBackend
from .protocol.errors import show
from .protocol.messages import Info
from .protocol.problems import Problem

_BY_MASS = ("alpha", "beta", "epsilon", "stratified")


def report_values(backend: BufferBackend, option: str, names: object) -> None:
    """For an option that takes the names of fields."""
    if not isinstance(names, Mapping):
        return
    cure = "each field comes whole; name a nested one as 'obs.camera', and slice the batch for less"
    if option == "first_only":
        cure = "each field comes for one step; for more, leave it out and slice the window"
    sentence = (
        f"buffer {backend.name!r} was read with {option}={show(names)}, whose values are ignored: "
        f"it means {show(list(names))}, so pass that list. Whatever the values, {cure}"
    )
    backend.report(Problem(f"values of {option}", sentence))


def report_ignored(
    backend: BufferBackend, options: Mapping[str, Any], info: Callable[[], Info]
) -> None:
    """For the options that a buffer was just given. `info` is called only if it is needed."""
    if options.get("durability") == "journal":
        report_temporary(backend, "has durability='journal'")
    unused = [option for option in _BY_MASS if option in options]
    syncs = options.get("journal_sync") == "always"
    counts_returns = options.get("max_deliveries") is not None
    if not (unused or syncs or counts_returns) or not (state := info()).config:
        return
    if unused and not state.traits().by_mass:
        names = " and ".join(unused)
        sentence = (
            f"buffer {backend.name!r} ignores {names}: its sampler is "
            f'{state.config["sampler"]!r}; did you mean kind="prioritized"?'
        )
        backend.report(Problem(f"ignores {names}", sentence))
    if syncs and (durability := state.config["durability"]) != "journal":
        sentence = (
            f"buffer {backend.name!r} ignores journal_sync: its durability is {durability!r}, so "
            'it keeps no journal; did you mean durability="journal"?'
        )
        backend.report(Problem("ignores journal_sync", sentence))
    if counts_returns and not (state.traits().consumes or any(f.late for f in state.schema or ())):
        sentence = (
            f"buffer {backend.name!r} ignores max_deliveries, which counts leases: it has no late "
            "field, and its draws consume nothing; did you mean max_times_sampled?"
        )
        backend.report(Problem("ignores max_deliveries", sentence))


def report_temporary(backend: BufferBackend, what: str) -> None:
    """For a call that asks for the buffer to be kept."""
    if backend.context.temporary_files:
        sentence = (
            f"buffer {backend.name!r} {what}, but its server has no data_dir, so its files are in "
            "a temporary folder that is removed when the server stops; pass data_dir= to local() "
            "to keep them"
        )
        backend.report(Problem("temporary files", sentence))
