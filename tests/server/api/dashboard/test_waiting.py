"""The status line gives the true reason for a wait, figures that add up, and the whole wait."""

import os
import re

from playwright.sync_api import expect

import replayhub
from harness import numbered, until

WAITED = rf"at \S+/{os.getpid()} has waited (under )?\d+ s"


def expect_wait(page, sentence):
    expect(page.locator(".sentence")).to_have_text(re.compile(f"^{sentence}\\.$"))
    expect(page.get_by_role("status")).to_have_text("Waiting")


def test_a_learner_at_an_empty_queue_is_not_told_of_min_size(visit, make, background):
    queue = make("queue", min_size=4)
    learner = background(queue.sample, 8)
    page = visit(queue)
    expect_wait(page, f"The learner {WAITED} for a batch, as the buffer is empty")
    queue.add({"x": 0})
    expect_wait(page, ".* as the buffer holds 1 item and the batch needs 8 distinct ones")
    queue.extend(numbered(1, 8))
    learner.result()


def test_the_limiters_figures_add_up(visit, make, background):
    buffer = make(capacity=2000, min_size=1000, samples_per_insert=4)
    buffer.extend(numbered(0, 2000))
    buffer.sample(5024)
    learner = background(buffer.sample, 1)
    reason = (
        "the limiter waits for inserts: sampling is 1,024 items ahead, past the tolerance of 400 "
        "(5,024 sampled, and the target is samples_per_insert * (inserted - min_size) = "
        "4 * (2,000 - 1,000) = 4,000)"
    )
    expect_wait(visit(buffer), f"The learner {WAITED} for a batch, as {re.escape(reason)}")
    buffer.extend(numbered(0, 156))
    learner.result()


def test_the_wait_goes_on_through_a_retry(tab, visit, make, background, start_proxy, shared_server):
    queue, proxy = make("queue"), start_proxy(shared_server)
    learner = background(replayhub.Client(proxy.url, timeout=120).buffer(queue.name).sample, 1)
    sentence = visit(queue).locator(".sentence")

    def seconds():
        return int((re.search(r"waited (\d+) s", sentence.text_content()) or [0, 0])[1])

    before, sent = until(lambda: (now := seconds()) >= 3 and now), proxy.sent_bytes
    proxy.hang_up()
    until(lambda: proxy.sent_bytes > sent)
    for _ in range(3):
        tab.hurry()
        tab.next_poll()
        assert seconds() >= before
    queue.add({"x": 0})
    learner.result()


def test_a_writer_at_a_full_queue_is_named(visit, make):
    queue = make("queue", capacity=5)
    with queue.writer() as writer:
        writer.extend(numbered(0, 6))
        reason = "the buffer holds 5 of 5 items and the store needs room for 1"
        expect_wait(visit(queue), f"The writer {WAITED} to store, as {reason}")
        queue.sample(1)
