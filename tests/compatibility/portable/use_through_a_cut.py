"""Waits for an item, for as long as that takes."""

import sys

import replayhub

if __name__ == "__main__":
    with replayhub.Client(sys.argv[1], timeout=120) as client:
        print(client.buffer("q").sample(1)["x"][0])
