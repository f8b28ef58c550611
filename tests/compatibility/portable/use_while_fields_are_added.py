"""For the first release: writes and learns while another client adds fields."""

import sys

import numpy as np

import replayhub

with replayhub.Client(sys.argv[1], timeout=20) as client:
    buffer = client.buffer("b")
    with buffer.writer(batch_size=8) as writer, buffer.batches(16) as batches:
        # The other client stores a negative number when it is done.
        while True:
            writer.extend({"x": np.arange(8)})
            writer.flush()
            batch = next(batches)
            assert list(batch.keys()) == ["x"]
            if batch["x"].min() < 0:
                break
    with buffer.writer() as writer:
        writer.add({"x": 1})
    buffer.extend({"x": np.arange(300)})
    assert buffer.info().schema == {"x": replayhub.Field("int64")}
    assert "upgrade" in buffer.info().problems[0]
    assert buffer.sample(4, fields=["weight"])["weight"].tolist() == [2] * 4
