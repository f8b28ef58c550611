"""What an `AsyncClient` and its buffers, writers, iterators and batches share."""

import functools
import logging
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from .._client import Client
from .._leasing.lease import Lease
from .._leasing.renewer import Renewer
from .._lifecycle import QUICK_CLOSE_SECONDS, close_at_exit
from ..protocol.errors import BufferNotFoundError, ReplayHubError
from .admission import Admission
from .waiting import LoopWaiting

log = logging.getLogger("replayhub")
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class LoopClient(Client):
    """A client whose calls yield to the event loop, if its `admission` runs them."""

    _waiting = LoopWaiting()

    def __init__(self, url: Any, **options: Any) -> None:
        super().__init__(url, **options)
        self.admission = Admission(self._context)
        # In a thread, since the loop may be blocked or may end right after a draw. Not in the one
        # that renews, which an ack to a lost shard would hold up.
        self._acks = Renewer(self._context)
        close_at_exit(self._backend)

    def __setstate__(self, state: dict[str, Any]) -> None:
        LoopClient.__init__(self, **state)

    def ack_later(self, lease: Lease) -> None:
        lease.stop_renewing()
        self._acks.release_by(functools.partial(_ack, lease), 0)

    def in_order(self, call: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        """The call, after the acks and releases that earlier calls have left to the background."""

        def ordered(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
            self._acks.await_releases(max(self._context.timeout, QUICK_CLOSE_SECONDS))
            self._renewer.await_releases()
            return call(*arguments, **options)

        return ordered


def _ack(lease: Lease) -> None:
    try:
        lease.ack()
    except BufferNotFoundError:
        return
    except ReplayHubError as error:
        log.warning("a batch was used, but its items may be delivered again: %s", error)
