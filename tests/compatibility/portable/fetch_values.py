"""Prints two published values, or why they cannot be fetched."""

import sys

import replayhub

with replayhub.Client(sys.argv[1], timeout=5) as client:
    for name in ("plain", "structured"):
        try:
            print(client.fetch(name).value)
        except replayhub.ReplayHubError as error:
            print(error)
