"""What a snapshot keeps of groups, late fields, leases, steps and drops."""

from typing import NamedTuple

from replayhub.protocol.data.dtypes import NDArrayAny

from ..change import RolloutChange


class SavedRollouts(NamedTuple):
    # Gives an empty buffer the holds and the log of drops.
    change: RolloutChange
    # The tracker's columns of these names, as far as slots have been used. None without a tracker.
    missing: NDArrayAny | None = None
    returns: NDArrayAny | None = None
