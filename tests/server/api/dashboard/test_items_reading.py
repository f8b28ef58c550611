"""All of a value can be read and copied."""

import ast
import json

import numpy as np
import pytest
from playwright.sync_api import expect

from replayhub import Field

from .items import field, stored


@pytest.fixture
def copied(tab):
    """Presses a field's Copy, and pastes. The page runs as it would on plain http elsewhere."""
    page = tab.page
    page.add_init_script("delete Navigator.prototype.clipboard")

    def copied(name):
        field(tab, name).get_by_role("button", name="Copy").click()
        expect(field(tab, name).get_by_role("status")).to_have_text("Copied")
        page.evaluate("""() => {
            window.pasted = new Promise((resolve) => document.onpaste = (event) => {
                event.preventDefault();
                resolve(event.clipboardData.getData("text/plain"));
            });
        }""")
        page.get_by_label("Item id").press("Control+V")
        return page.evaluate("pasted")

    return copied


def show_all(tab, name):
    field(tab, name).get_by_role("button", name="Show all").click()
    expect(field(tab, name).get_by_role("button", name="Show less")).to_be_visible()
    return stored(tab, name).all_text_contents()


def test_a_long_text_and_a_long_row_are_shown_and_copied_whole(tab, visit, make, copied):
    say = "".join(f"{n:04} " for n in range(999)) + "\u202e\r\n😀."
    row = np.random.default_rng(0).normal(size=300)
    buffer = make()
    item_id = buffer.add({"say": say, "row": row, "longer": say * 20})
    visit(buffer, "/inside")
    expect(field(tab, "say")).to_contain_text("5,000 characters")
    expect(field(tab, "say")).not_to_contain_text("0998")
    # The start ends with a whole number.
    start = json.loads(stored(tab, "row").text_content().rstrip(", ") + "]")
    assert 5 < len(start) < 300
    assert start == row[: len(start)].tolist()
    assert copied("longer") == say * 20

    # These came with the item, so they outlast it.
    buffer.delete([item_id])
    assert show_all(tab, "say") == [say.replace("\u202e", "\\u202e").replace("\r", "\\u000d")]
    assert json.loads(*show_all(tab, "row")) == json.loads(copied("row")) == row.tolist()
    assert copied("say") == say


def test_tokens_are_numbers_first_and_a_picture_has_its_numbers(tab, visit, make, copied):
    rng = np.random.default_rng(0)
    tokens = rng.integers(0, 50_000, (16, 64), np.int32)
    photo = rng.integers(0, 256, (20, 30, 3), np.uint8)
    buffer = make()
    buffer.add({"tokens": tokens, "photo": photo})
    visit(buffer, "/inside")
    expect(stored(tab, "tokens")).to_contain_text(str(tokens[0].tolist()))
    numbers, picture = stored(tab, "tokens"), field(tab, "tokens").locator("canvas")
    assert numbers.bounding_box()["y"] < picture.bounding_box()["y"]
    expect(stored(tab, "photo")).to_have_count(0)
    assert json.loads(*show_all(tab, "tokens")) == tokens.tolist()
    assert json.loads(*show_all(tab, "photo")) == json.loads(copied("photo")) == photo.tolist()


def test_each_string_of_a_list_stands_apart(tab, visit, make, copied):
    turns = ["one\ntwo", "", "<b>three", *"456789"]
    buffer = make(schema={"turns": Field("str", (None,))})
    buffer.add({"turns": turns})
    visit(buffer, "/inside")
    cells = field(tab, "turns").locator(".cell")
    expect(cells).to_have_text(
        ["[0]one two", "[1]empty string", "[2]<b>three", "[3]4", "[4]5", "[5]6"]
    )
    assert show_all(tab, "turns") == [turn for turn in turns if turn]
    assert ast.literal_eval(copied("turns")) == turns


def test_the_longest_row_is_laid_out_a_block_at_a_time(tab, visit, make):
    row, say = np.random.default_rng(0).normal(size=250_000), "a" + "😀" * 25_000
    buffer = make()
    buffer.add({"row": row, "say": say})
    visit(buffer, "/inside")
    assert json.loads(*show_all(tab, "row")) == row.tolist()
    blocks = stored(tab, "row").locator(".block")
    expect(blocks.last).to_have_css("content-visibility", "auto")
    # No number is cut in two, and no character.
    assert {text[-2:] for text in blocks.all_text_contents()[:-1]} == {", "}
    assert show_all(tab, "say") == [say]
    parts = stored(tab, "say").locator(".block").all_text_contents()
    assert parts == [say[:10_000], say[10_000:20_000], say[20_000:]]


def test_a_number_keeps_to_one_line_and_the_start_of_a_blob_has_whole_bytes(tab, visit, make):
    buffer = make()
    buffer.add({"x": 1, "long": np.float64(-1.2345678901234567e-300), "blob": bytes(500)})
    visit(buffer, "/inside")
    expect(stored(tab, "long")).to_have_text("-1.2345678901234568e-300")
    assert stored(tab, "long").bounding_box()["height"] == stored(tab, "x").bounding_box()["height"]
    assert ast.literal_eval(stored(tab, "blob").text_content() + "'") == bytes(149)


def test_the_ranges_claim_no_chance_where_every_filled_value_was_read(tab, visit, make):
    buffer = make(schema={"x": Field("int64"), "reward": Field("float32", late=True)})
    ids = buffer.extend({"x": np.arange(5)})
    buffer.update(ids[:2], {"reward": [1, 3]})
    visit(buffer, "/inside")
    expect(tab.card("Fields")).to_contain_text("From the 5 items here")
    expect(tab.card("Fields")).to_contain_text("Late fields that are not filled are left out.")


def test_beyond_the_limit_the_page_gives_python_that_reads_the_value(tab, visit, make):
    long, huge = "a " * 500_001, bytes(17 << 20)
    buffer = make(capacity=2)
    buffer.add({"info": {'lo"ng': long}, "huge": huge})
    visit(buffer, "/inside")
    field(tab, 'info.lo"ng').get_by_role("button", name="Copy").click()
    expect(field(tab, 'info.lo"ng')).to_contain_text("more than this page shows or copies")
    expect(field(tab, 'info.lo"ng').get_by_role("button", name="Copy")).to_be_hidden()
    tab.provoke("400")
    field(tab, "huge").get_by_role("button", name="Show all").click()
    for name, value in ('info.lo"ng', long), ("huge", huge):
        python = field(tab, name).locator(".beyond pre").text_content()
        assert eval(python, {"buffer": buffer}) == value
