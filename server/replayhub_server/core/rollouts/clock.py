"""The time by which leases and groups run out. It is never saved, so a restart starts them anew."""

import time
from collections.abc import Callable

now: Callable[[], float] = time.monotonic
