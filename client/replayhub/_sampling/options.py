"""The options of `sample`, `get` and the like: from arguments to a request, and on to a Batch."""

import functools
import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypedDict, get_args

import numpy as np
from msgspec.structs import replace

from .._backends.base import BufferBackend
from .._backends.prefetcher import Drawn
from .._batch.batch import Batch, batch_of
from ..protocol import commands, messages
from ..protocol.data.tree import Path
from ..protocol.errors import InvalidRequestError, show, suggest
from ..protocol.limits import MAX_STEPS, check_count
from .hindsight import Hindsight, relabel
from .offsets import check_offsets

FieldNames = Iterable[str | Path] | str


class ShapeOptions(TypedDict, total=False):
    n_step: int | None
    gamma: float | None
    sequence_length: int | None
    pad: bool
    cross_episodes: bool
    stride: int
    first_only: FieldNames | None
    burn_in: int
    offsets: Mapping[Any, Any] | None
    pad_mode: messages.PadMode


class SampleOptions(ShapeOptions, total=False):
    replace: bool | None
    normalize: messages.Normalize
    fields: FieldNames | None
    hindsight: Hindsight | None


@dataclass(slots=True)
class Sampling:
    backend: BufferBackend
    request: messages.Sample
    hindsight: Hindsight | None

    @classmethod
    def of(cls, backend: BufferBackend, n: int, beta: object, options: SampleOptions) -> "Sampling":
        request = messages.Sample(check_count(n, "the batch size"), check_beta(beta))
        for name, value in options.items():
            if name not in _CHECKS:
                hint = suggest(name, [*_CHECKS, "beta", "timeout"])
                raise InvalidRequestError(f"sampling has no option {show(name)}{hint}")
            if value is not None:
                setattr(request, name, _CHECKS[name](value, name))
        request.coded_frames = backend.frame_coding()
        return cls(backend, request, options.get("hindsight"))

    def on(self, backend: BufferBackend) -> "Sampling":
        """The same options for another buffer."""
        request = replace(self.request, coded_frames=backend.frame_coding())
        return Sampling(backend, request, self.hindsight)

    def draw(self, wait: float) -> Batch:
        backend, request = self.backend, self.request
        if backend.unfinished.stores:
            backend.unfinished.forget_store()
        if not backend.consumes:
            return self.batch(backend.sample(request, wait))
        consume = functools.partial(backend.consume, request, wait)
        return backend.unfinished.sample(request, consume, self.batch)

    def batch(self, rows: Drawn) -> Batch:
        if isinstance(rows, Batch):
            return rows
        for warning in rows.warnings:
            self.backend.context.warn_once(warning)
        self.backend.warn(rows.problems)
        hindsight, goals, gamma = self.hindsight, rows.goals, self.request.gamma
        if hindsight is None or goals is None:
            return batch_of(rows)
        return batch_of(
            rows, lambda items, discounts: relabel(hindsight, goals, items, discounts, gamma)
        )


def row_shape(call: str, options: ShapeOptions) -> messages.RowShape:
    """For a call that draws nothing."""
    shape, known = messages.RowShape(), ShapeOptions.__annotations__
    for name, value in options.items():
        if name not in known:
            hint = suggest(name, [*known, "fields"])
            raise InvalidRequestError(f"{call} has no option {show(name)}{hint}")
        if value is not None:
            setattr(shape, name, _CHECKS[name](value, name))
    return shape


def read_rows(backend: BufferBackend, request: messages.Get) -> Batch:
    rows = backend.call(commands.GET, request)
    for warning in rows.warnings:
        backend.context.warn_once(warning)
    backend.warn(rows.problems)
    return batch_of(rows)


def check_beta(beta: object) -> float | None:
    if callable(beta):
        raise InvalidRequestError(
            "beta must be a number; only batches() takes a function of the step"
        )
    return None if beta is None else _number(beta, "beta")


def field_names(fields: Any, option: str = "fields") -> list[str | Path] | None:
    if fields is None:
        return None
    several = isinstance(fields, Iterable) and not isinstance(fields, str)
    names: list[str | Path] = list(fields) if several else [fields]
    for name in names:
        if not isinstance(name, str | tuple):
            raise InvalidRequestError(
                f"{option} has {show(name)}, but must be a list of dotted names or tuples"
            )
    return names


def _number(value: object, option: str) -> float:
    if isinstance(value, bool) or not isinstance(value, float | numbers.Real):
        raise InvalidRequestError(f"{option} is {show(value)}, but must be a number")
    return float(value)


def _switch(value: object, option: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InvalidRequestError(f"{option} is {show(value)}, but must be True or False")
    return bool(value)


def _steps(value: object, option: str) -> int:
    return check_count(value, option, 1, MAX_STEPS)


def _normalize(value: object, option: str) -> object:
    if value not in get_args(messages.Normalize):
        raise InvalidRequestError(
            f"{option} is {show(value)}, but must be 'batch', 'buffer' or 'none'"
        )
    return value


def _pad_mode(value: object, option: str) -> object:
    if not isinstance(value, str) or value not in get_args(messages.PadMode):
        raise InvalidRequestError(f"{option} is {show(value)}, but must be 'edge' or 'zero'")
    return str(value)


def _hindsight(value: object, option: str) -> messages.HindsightOptions:
    if not isinstance(value, Hindsight):
        raise InvalidRequestError(
            f"{option} is {show(value)}, but must be a replayhub.Hindsight(compute_reward)"
        )
    return messages.HindsightOptions(
        value.strategy, float(value.ratio), value.compute_terminated is not None
    )


_CHECKS: dict[str, Callable[[Any, str], object]] = {
    "replace": _switch,
    "normalize": _normalize,
    "fields": field_names,
    "n_step": _steps,
    "gamma": _number,
    "sequence_length": _steps,
    "pad": _switch,
    "cross_episodes": _switch,
    "stride": check_count,
    "first_only": field_names,
    "burn_in": lambda value, option: check_count(value, option, 0, MAX_STEPS),
    "offsets": check_offsets,
    "pad_mode": _pad_mode,
    "hindsight": _hindsight,
}
