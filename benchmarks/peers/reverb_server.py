"""Reverb's server, in Reverb's environment. It serves until its input ends."""

import json
import os
import sys
import tempfile

import reverb

from machinery import isolation


def main() -> None:
    isolation.require()
    capacity, names, checkpoint = json.loads(input())
    selectors, limiter = reverb.selectors, reverb.rate_limiters.MinSize
    server = reverb.Server(
        [
            reverb.Table(name, selectors.Prioritized(0.6), selectors.Fifo(), capacity, limiter(1))
            for name in names
        ],
        checkpointer=reverb.checkpointers.DefaultCheckpointer(
            tempfile.mkdtemp(), fallback_checkpoint_path=checkpoint
        ),
    )
    print(server.port, flush=True)
    sys.stdin.read()
    os._exit(0)


if __name__ == "__main__":
    main()
