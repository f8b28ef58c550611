// One field's value as text: its start, all of it on request, and a way to copy it.

import { explain } from "../api.js";
import { copyText } from "../clipboard.js";
import { h, marked, setAttribute, setHidden, setText } from "../dom.js";

const FOLDED = { characters: 600, lines: 8, cells: 6 };
// Up to 10,000 characters that end with a line or a word, if they can.
const BLOCK = /.{1,10000}$|.{5000,10000}\n|.{5000,10000} |.{10000}/gsu;

/** Only the start, without buttons. */
export function valueStart(value) {
  return cellList(fold(value));
}

/** `field.value` may be null or partial. `source` has the `looks`, the item's `id` and `number`. */
export function valueView(field, { looks, id, number }) {
  const [body, beyond] = [h("div.cells"), h("div.beyond")];
  const [size, error] = [h("span.muted"), h("p.error", { role: "alert" })];
  const outcome = h("span.muted", { role: "status" });
  const toggle = h("button", { type: "button", onclick: () => withAll(flip) });
  const copy = h("button", { type: "button", onclick: () => withAll(copyAll) }, "Copy");
  const more = field.picture && !field.value ? "Show all numbers" : "Show all";
  let { value } = field;
  // Whether the server has given all that it will.
  let fetched = Boolean(value?.whole);
  let open = false;
  let then;

  const rest = looks.channel(
    (answer) => {
      [value, fetched] = [answer, true];
      setText(error, "");
      then();
    },
    (failure) => {
      // The answer to a repeat may come much later, when the clipboard holds something else.
      then = unfold;
      setText(error, explain(failure));
      if (failure.status === 400) beyond.replaceChildren(...python(field, id));
    },
  );

  function withAll(action) {
    then = action;
    if (fetched) action();
    else rest.ask("value", { id, field: number });
  }

  function flip() {
    open = !open;
    draw();
  }

  function unfold() {
    open = true;
    draw();
  }

  function copyAll() {
    if (!value.whole) return unfold();
    const done = copyText(value.literal ?? value.cells[0].text);
    setText(outcome, done ? "Copied" : "Not copied: press Copy again");
  }

  function draw() {
    const start = value && fold(value);
    // A picture without a value stands for its numbers.
    const shown = open ? value : field.value && start;
    const tooLarge = fetched && !value.whole;
    body.replaceChildren(...(shown ? [cellList(shown)] : []));
    setAttribute(body, "data-open", open || null);
    setText(toggle, open ? "Show less" : more);
    setHidden(toggle, field.value && start.whole);
    // Half of a value in the clipboard would pass for all of it.
    setHidden(copy, tooLarge);
    setText(size, shown ? value.size : "");
    setText(outcome, "");
    const limit = h("p.muted", "That is more than this page shows or copies. Above is its start.");
    beyond.replaceChildren(...(open && tooLarge ? [limit, ...python(field, id)] : []));
  }

  draw();
  return {
    element: h("div", body, h("div.tools", toggle, copy, size, outcome), error, beyond),
    close: rest.cancel,
  };
}

function python({ path }, id) {
  const keys = path.map((key) => `[${JSON.stringify(key)}]`).join("");
  return [
    h("p.muted", "This reads all of it in Python, and does not count as a sample:"),
    h("pre.stored", `buffer.get([${id}])${keys}[0]`),
  ];
}

function fold({ cells, whole }) {
  const first = cells.slice(0, FOLDED.cells);
  const room = Math.ceil(FOLDED.characters / Math.min(first.length, 3));
  const lines = first.length > 1 ? 3 : FOLDED.lines;
  const folded = first.map(({ index, text, cut }) => {
    const start = shortened(text, room).split("\n", lines).join("\n");
    return { index, text: start, cut: cut || start !== text };
  });
  const all = whole && first.length === cells.length && !folded.some(({ cut }) => cut);
  return { cells: folded, whole: all };
}

/** Cuts no number in two, which would make it another, and no character or byte either. */
function shortened(text, room) {
  if (text.length <= room) return text;
  return text.slice(0, room).replace(/(?<=\s)\S{1,30}$|[\ud800-\udbff]$|\\(x\w?)?$/, "");
}

/** The browser lays out only the blocks in view. Megabytes at once would freeze the page. */
function inBlocks(text) {
  const blocks = text.match(BLOCK) ?? [];
  return blocks.length > 1 ? blocks.map((block) => h("span.block", marked(block))) : marked(text);
}

function cellList({ cells, whole }) {
  const row = ({ index, text, cut }) =>
    h(
      "div.cell",
      index.length > 0 && h("span.type", index.map((n) => `[${n}]`).join("")),
      text || cut
        ? h("pre.stored", { "data-cut": cut || null }, inBlocks(text))
        : h("p.muted", "empty string"),
    );
  const goesOn = !whole && cells[0].index.length > 0;
  return h("div", cells.map(row), goesOn && h("p.muted", "…"));
}
