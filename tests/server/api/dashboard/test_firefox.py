"""The other tests use Chromium. These go through each view once in the system's own Firefox."""

import re

import numpy as np
import pytest
from selenium.webdriver import ActionChains, Firefox, FirefoxOptions, FirefoxService, Keys
from selenium.webdriver.common.by import By

from harness import numbered, steps, until
from programs import environment, require

from .canvases import INKED

# Under WebDriver, Firefox itself turns off updates, telemetry and safe browsing.
PREFERENCES = {
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "services.settings.server": "data:,#remote-settings-dummy/v1",
}


@pytest.fixture(scope="module")
def firefox():
    options = FirefoxOptions()
    options.binary_location = require("firefox-esr")
    options.add_argument("--headless")
    options.enable_bidi = True
    for name, value in PREFERENCES.items():
        options.set_preference(name, value)
    # Given both programs, Selenium downloads nothing. The variable allows Firefox only loopback.
    variables = environment(MOZ_DISABLE_NONLOCAL_CONNECTIONS="1")
    with Firefox(options, FirefoxService(require("geckodriver"), env=variables)) as driver:
        driver.set_window_size(1280, 1000)
        driver.implicitly_wait(30)
        yield driver


class Page:
    def __init__(self, driver):
        self.driver = driver

    def find(self, selector):
        return self.driver.find_element(By.CSS_SELECTOR, selector)

    def call(self, function, *arguments):
        return self.driver.execute_script(f"return ({function})(...arguments)", *arguments)

    def shows(self, selector, pattern):
        text = "selector => document.querySelector(selector)?.innerText ?? ''"
        until(lambda: re.search(pattern, self.call(text, selector)))


# It asks for the servers' fixtures so as to leave the page before those take buffers away.
@pytest.fixture
def page(firefox, client, start_server):
    """Fails the test if the page had an error."""
    errors = []
    handler = firefox.script.add_javascript_error_handler(lambda entry: errors.append(entry.text))
    yield Page(firefox)
    # Once this one is heard, so were those before it.
    firefox.execute_script("Promise.reject(new Error('the end'))")
    until(lambda: "Error: the end" in errors)
    firefox.get("about:blank")
    firefox.script.remove_javascript_error_handler(handler)
    assert errors == ["Error: the end"]


def test_the_overview_leads_to_charts_that_are_drawn(page, make, shared_server):
    buffer = make("prioritized", capacity=200)
    buffer.add_episode(steps(0, 50, "terminated"), priorities=np.arange(1, 51))
    page.driver.get(shared_server.url)
    page.shows(".buffers", "50 of 200 items")
    page.driver.find_element(By.LINK_TEXT, buffer.name).click()
    page.shows("[aria-label=Fill] .value", "^50$")
    buffer.add_episode(steps(50, 100, "terminated"))
    buffer.sample(10)

    canvases = "() => [...document.querySelectorAll('.chart canvas')]"
    until(lambda: [page.call(INKED, canvas) > 5 for canvas in page.call(canvases)] == [True] * 8)
    chart = page.find("[aria-label=Fill] .u-over")
    ActionChains(page.driver).move_to_element(chart).perform()
    page.shows("[aria-label=Fill] .tip", r"[\d:]{8} · \d+$")


def test_an_item_shows_its_picture_and_its_text(page, make, shared_server):
    buffer = make()
    picture = np.zeros((32, 32, 3), np.uint8)
    picture[:, 16:] = 200, 30, 90
    buffer.add({"obs": picture, "text": "<b>two</b>\nlines"})
    page.driver.get(f"{shared_server.url}/#/buffers/{buffer.name}/inside")
    page.shows("[aria-label=Item]", "<b>two</b>\nlines")
    canvas = page.find("[aria-label=Item] canvas")
    pixel = "(canvas, x) => [...canvas.getContext('2d').getImageData(x, 0, 1, 1).data]"
    assert [page.call(pixel, canvas, x) for x in (15, 16)] == [[0, 0, 0, 255], [200, 30, 90, 255]]
    assert canvas.size["width"] == canvas.size["height"] > 32


def test_a_long_text_is_shown_and_copied_whole(page, make, shared_server):
    text = "".join(f"{n:05} " for n in range(8000)) + "end"
    buffer = make()
    buffer.add({"text": text})
    page.driver.get(f"{shared_server.url}/#/buffers/{buffer.name}/inside")
    page.find(".tools button").click()
    assert page.find("[data-open] pre").get_property("textContent") == text
    page.find(".tools button + button").click()
    page.shows(".tools [role=status]", "^Copied$")
    page.find(".look-up input").send_keys(Keys.CONTROL, "v")
    until(lambda: page.find(".look-up input").get_property("value") == text)


def test_the_token_is_asked_for_and_the_page_outlives_its_server(page, start_server):
    server = start_server("--token", "s3cret")
    with server.client(token="s3cret") as client:
        client.create_buffer("b", capacity=10, durability="journal").extend(numbered(0, 3))
    page.driver.get(f"{server.url}/#/buffers/b")
    for token, outcome in ("wrong", "not this server's"), ("s3cret", "int64"):
        page.find("#token").send_keys(token, Keys.ENTER)
        page.shows("main", outcome)

    server.kill()
    page.shows("#notice", "cannot be reached")
    server.start()
    with server.client(token="s3cret") as client:
        client.buffer("b").add({"x": 3})
    page.shows("[aria-label=Fill] .value", "^4$")
    page.shows("#notice", "^$")
