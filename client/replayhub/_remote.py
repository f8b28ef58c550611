"""One buffer on one server: what `Buffer`, `Writer` and `Batches` send their requests through."""

import numbers
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol, TypeVar, get_args

import numpy as np
from msgspec import Struct

from ._net.channel import Request
from ._net.transport import Transport, encode, management
from .protocol import messages
from .protocol.errors import InvalidRequestError, ServerUnavailableError, WaitTimeoutError, show
from .protocol.limits import check_count
from .protocol.tree import Path

_Reply = TypeVar("_Reply", bound=Struct)

FieldNames = Iterable[str | Path] | str


class Flushable(Protocol):
    def finish_quietly(self, patience: float | None = None) -> None: ...


def patience_after(error: BaseException | None) -> float | None:
    """How long to go on sending on the way out. None is the client's timeout."""
    hurry = isinstance(error, KeyboardInterrupt | ServerUnavailableError | WaitTimeoutError)
    return 1.0 if hurry else None


@dataclass(frozen=True)
class Remote:
    transport: Transport
    name: str
    # The client's writers and iterators, which it flushes when it closes.
    open_streams: "weakref.WeakSet[Flushable]"

    def request(self, verb: str, message: Struct, wait: float | None = None) -> Request:
        return Request(f"/v1/buffers/{self.name}/{verb}", encode(message), wait, self.name)

    def call(
        self, verb: str, message: Struct, kind: type[_Reply], wait: float | None = None
    ) -> _Reply:
        return self.transport.call(self.request(verb, message, wait), kind)

    def info(self) -> messages.Info:
        return self.transport.call(management("GET", self.name), messages.Info)

    def usable_info(self) -> messages.Info:
        """Like `info`, but a buffer that could not be loaded raises its error."""
        info = self.info()
        if info.problems:
            self.call("size", messages.Request(), messages.Size)
        return info


def sample_request(
    n: int, beta: float | None, replace: bool | None, normalize: str, fields: FieldNames | None
) -> messages.Sample:
    if replace is not None and not isinstance(replace, bool | np.bool_):
        raise InvalidRequestError(f"replace is {show(replace)}, but must be True, False or None")
    if normalize not in _NORMALIZE:
        raise InvalidRequestError(
            f"normalize is {show(normalize)}, but must be 'batch', 'buffer' or 'none'"
        )
    return messages.Sample(
        check_count(n, "the batch size"),
        check_beta(beta),
        None if replace is None else bool(replace),
        normalize,  # type: ignore[arg-type]
        field_names(fields),
    )


_NORMALIZE = get_args(messages.Normalize)


def check_beta(beta: object) -> float | None:
    if beta is None:
        return None
    if isinstance(beta, bool) or not isinstance(beta, float | numbers.Real):
        hint = "; only batches() takes a function of the step" if callable(beta) else ""
        raise InvalidRequestError(f"beta is {show(beta)}, but must be a number{hint}")
    return float(beta)


def field_names(fields: FieldNames | None) -> list[str | Path] | None:
    if fields is None:
        return None
    names: list[str | Path] = (
        list(fields) if isinstance(fields, Iterable) and not isinstance(fields, str) else [fields]
    )
    for name in names:
        if not isinstance(name, str | tuple):
            raise InvalidRequestError(
                f"fields has {show(name)}, but must be a list of dotted names or tuples"
            )
    return names
