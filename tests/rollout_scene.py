"""A queue of rollouts in which each number that people are shown is known."""

from replayhub import Field

SCHEMA = {
    "prompt": Field("int64"),
    "version": Field("int64"),
    "<b>reward": Field("float32", late=True),
}


def grouped_queue(client, name="rollouts", **options):
    options = {"capacity": 1000, "drop_if_equal": "<b>reward", **options}
    return client.create_buffer(
        name, kind="queue", group_by="prompt", group_size=2, schema=SCHEMA, **options
    )


def store(buffer, prompts, version=0, rewards=(0, 1), members=2):
    """Without `rewards`, the members are unscored."""
    keys = [prompt for prompt in prompts for _ in range(members)]
    scores = {"<b>reward": list(rewards[:members]) * len(prompts)} if rewards else {}
    return buffer.extend({"prompt": keys, "version": [version] * len(keys), **scores})


def set_scene(buffer):
    """Returns a batch, whose lease lasts while it is referenced.

    Groups: 5 open, 4 unscored, 3 ready, 1 leased, 2 in one step each, 6 stale and 7 equal.
    Items by version: 6 of 10, 6 of 11 and 13 of 12. Step 0 is committed.
    """
    buffer.configure(min_version=10)
    store(buffer, range(4), version=10)
    for step in range(3):
        buffer.take_step(step, 1)
    buffer.commit_step(0)
    leased = buffer.take(1)
    store(buffer, range(10, 13), version=11)
    store(buffer, range(20, 24), version=12, rewards=None)
    store(buffer, range(30, 35), version=12, members=1)
    store(buffer, range(40, 46), version=9)
    store(buffer, range(50, 57), version=12, rewards=(1, 1))
    return leased
