"""What a batch knows of its lease."""

from typing import Any, NoReturn, Protocol, Self

from ..protocol.errors import InvalidRequestError


class Lease(Protocol):
    """It is renewed for as long as something refers to it."""

    def ack(self) -> None: ...

    def release(self) -> None: ...

    def leave(self, error: BaseException | None) -> None:
        """At the end of a `with` block."""


class Borrowed:
    """Keeps the leases of other batches alive, for a batch that was made of their rows."""

    def __init__(self, leases: "list[Lease | Borrowed]") -> None:
        # Flat, so that a batch which is selected from again and again makes no long chain.
        self._leases: set[Lease] = set()
        for lease in leases:
            self._leases |= lease._leases if isinstance(lease, Borrowed) else {lease}

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def borrow(leases: list[Lease | Borrowed | None]) -> Borrowed | None:
    present = [lease for lease in leases if lease is not None]
    return Borrowed(present) if present else None


def refuse(lease: Borrowed | None) -> NoReturn:
    if lease is None:
        raise InvalidRequestError(
            "this batch has no lease to ack or release: only a batch from take() has one"
        )
    raise InvalidRequestError(
        "this batch was made by select() or concat(), but a lease ends as a whole: "
        "ack or release the batch that take() returned"
    )
