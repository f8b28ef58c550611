import re
import signal

import psutil
from playwright.sync_api import expect

from harness import numbered, until

TOKEN, READ_TOKEN = "full-s3cret", "read-s3cret"
# A request that is under way at a kill is cut instead of refused.
GONE = "ERR_CONNECTION_REFUSED", "ERR_CONNECTION_RESET", "ERR_EMPTY_RESPONSE"


def stop(server):
    server.process.send_signal(signal.SIGSTOP)
    until(lambda: psutil.Process(server.process.pid).status() == psutil.STATUS_STOPPED)


def requests_within(tab, milliseconds):
    """What the page asks for while its clock runs on."""
    before = len(tab.requests)
    tab.page.clock.run_for(milliseconds)
    # Requests are reported in order, so this one comes after any that the timers made.
    with tab.page.expect_request("**/healthz"):
        # A stopped server may be killed before it answers, which is no error of the page.
        tab.page.evaluate("void fetch('healthz').catch(() => {})")
    return tab.requests[before:-1]


def test_a_token_is_asked_for_kept_out_of_urls_and_forgotten(tab, start_server):
    server = start_server("--token", TOKEN, "--read-token", READ_TOKEN)
    with server.client(token=TOKEN) as client:
        client.create_buffer("b", capacity=5).add({"x": 12345})
    tab.provoke("401")
    page = tab.open(server.url, "buffers/b/inside")

    def enter(token):
        expect(page.get_by_label("Token")).to_be_focused()
        page.keyboard.insert_text(token)
        page.keyboard.press("Enter")

    enter("wrong-s3cret")
    expect(page.get_by_text("That token is not this server's")).to_be_visible()
    enter("sécret")
    expect(page.get_by_text("only ASCII")).to_be_visible()
    page.get_by_label("Token").clear()
    enter(f" {READ_TOKEN} ")
    expect(tab.card("Item")).to_contain_text("12345")
    page.reload()
    expect(tab.card("Item")).to_contain_text("12345")
    assert len(tab.complaints) == 2

    page.get_by_role("button", name="Forget token").click()
    expect(page.locator("main")).not_to_contain_text("12345")
    page.reload()
    enter(TOKEN)
    expect(tab.card("Item")).to_contain_text("12345")
    assert "s3cret" not in "".join([*tab.requests, page.url, page.content()])


def test_a_server_that_hangs_or_is_gone_is_noticed_and_found_again(timed_tab, server):
    tab = timed_tab
    with server.client() as client:
        client.create_buffer("b", capacity=10, durability="journal").extend(numbered(0, 3))
    page = tab.open(server.url, "buffers/b")
    notice, main = page.locator("#notice"), page.locator("main")
    expect(tab.card("Newest item")).to_contain_text("int64")

    stop(server)
    # A request that was answered just before may not have been reported yet.
    requests_within(tab, 0)
    assert len(requests_within(tab, 5000)) <= 1
    expect(notice).to_have_text(re.compile(r"not answering. What you see is from \d\d:\d\d:\d\d"))
    expect(main).not_to_have_css("opacity", "1")
    server.process.send_signal(signal.SIGCONT)
    expect(notice).to_be_empty()

    tab.provoke(*GONE)
    server.kill()
    expect(notice).to_contain_text("cannot be reached")
    expect(page.locator("#connection")).to_have_text("Stale")
    expect(tab.value("Fill")).to_have_text("3")
    page.clock.fast_forward(86_400_000)
    expect(notice).to_have_text(re.compile(r"What you see is from [\d:]{8} on \d+ \w+\. "))

    server.start()
    with server.client() as client:
        client.buffer("b").add({"x": 3})
    expect(tab.value("Fill")).to_have_text("4")
    expect(notice).to_be_empty()
    expect(main).to_have_css("opacity", "1")


def test_a_hidden_tab_asks_for_nothing(timed_tab, shared_server):
    page = timed_tab.open(shared_server.url)
    expect(page.locator("#connection")).to_have_text("Live")
    # A headless browser hides no tab.
    set_hidden = """value => {
        Object.defineProperty(document, "hidden", { value, configurable: true });
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    page.evaluate(set_hidden, True)
    assert requests_within(timed_tab, 60_000) == []
    expect(page.locator("#connection")).to_have_text("Paused")
    with page.expect_response("**/watch/overview"):
        page.evaluate(set_hidden, False)
    expect(page.locator("#connection")).to_have_text("Live")


def test_a_view_that_has_shown_nothing_is_neither_live_nor_stale(timed_tab, server):
    with server.client() as client:
        client.create_buffer("b", capacity=10)
    page = timed_tab.open(server.url)
    label, notice = page.locator("#connection"), page.locator("#notice")
    expect(label).to_have_text("Live")
    stop(server)
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 60)
    page.get_by_role("link", name="b", exact=True).click()
    expect(label).to_have_text("Loading")
    expect(notice).to_be_empty()
    page.clock.run_for(5000)
    expect(label).to_have_text("No data")
    expect(notice).to_have_text("The server is not answering. This page keeps trying.")


def test_a_token_that_is_no_longer_needed_is_not_asked_for(tab, start_server):
    server = start_server("--token", TOKEN)
    tab.provoke("401", *GONE)
    page = tab.open(server.url)
    page.get_by_label("Token").fill(TOKEN)
    page.keyboard.press("Enter")
    expect(page.get_by_text("A read-only token cannot create a buffer")).to_be_visible()
    server.flags = []
    server.crash()
    page.get_by_role("button", name="Forget token").click()
    expect(page.get_by_text("This server has no buffers")).to_be_visible()
    expect(page.locator("main")).not_to_contain_text("token", ignore_case=True)
