"""Charges the replies that wait for their clients to read them."""

from collections import Counter
from collections.abc import Callable

from ..service.allowance import Allowance
from ..service.context import Context


class UnsentReplies:
    def __init__(self, allowance: Allowance) -> None:
        self._allowance = allowance
        # By the name and version of a published value, whose memory all its replies share.
        self._holders: dict[object, Context] = {}
        self._readers: Counter[object] = Counter()

    def hold(self, context: Context, size: int, shared: object) -> Callable[[], None]:
        """From now on, the request holds just its reply. Returns what frees that."""
        resize = self._allowance.resize
        if shared is None:
            resize(context, size)
            return lambda: resize(context, 0)

        def release() -> None:
            self._readers[shared] -= 1
            if not self._readers[shared]:
                del self._readers[shared]
                resize(self._holders.pop(shared), 0)

        resize(context, 0)
        resize(self._holders.setdefault(shared, Context()), size)
        self._readers[shared] += 1
        return release
