"""Actors and learners for the limiter's tests, which a new process can import."""

import random

from harness import steps


def act(buffer, seed, total, most):
    rng = random.Random(seed)
    with buffer.writer(batch_size=most) as writer:
        while total:
            count = min(rng.choice([1, 5, most, 9 * most]), total)
            total -= count
            if count <= most and rng.random() < 0.5:
                buffer.extend(steps(0, count, "terminated"))
            else:
                writer.extend(steps(0, count, "terminated"))


def learn(buffer, seed, count, n):
    if seed % 2:
        for _ in range(count):
            buffer.sample(n)
        return
    with buffer.batches(n, timeout=60) as batches:
        for _, batch in zip(range(count), batches, strict=False):
            batches.update_priorities(batch.ids, batch["reward"] + 1)
