"""Uses shards with a limiter, which this SDK cannot apply."""

import sys

import pytest

import replayhub


def main(url):
    with replayhub.Client(url, timeout=20) as client:
        buffer = client.create_buffer("paced", capacity=30)
        buffer.extend({"x": range(30)})
        writer, batches = buffer.writer(), buffer.batches(4, prefetch=0)
        next(batches)
        buffer.configure(samples_per_insert=1)
        writer.add({"x": 30})
        for call in (
            lambda: buffer.add({"x": 0}),
            lambda: buffer.sample(1),
            lambda: buffer.sample(99, replace=False),
            lambda: next(batches),
            writer.flush,
        ):
            with pytest.raises(replayhub.ReplayHubError, match="too old for: upgrade it"):
                call()
        assert (buffer.info().inserted, buffer.info().sampled) == (30, 4)
        buffer.configure(samples_per_insert=None)
        writer.close()
        assert buffer.info().inserted == 31


if __name__ == "__main__":
    main(sys.argv[1])
