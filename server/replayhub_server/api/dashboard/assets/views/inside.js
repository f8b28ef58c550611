// The tab that browses a buffer's items. It asks for them only when it opens, or is told to.

import { explain, looker } from "../api.js";
import { h, setAttribute, setHidden, setText } from "../dom.js";
import { clock, duration, number } from "../format.js";
import { ORDERS, insideLink } from "../routes.js";
import { byInterest } from "./item.js";
import { card, switcher } from "./parts.js";
import { thumbnail } from "./picture.js";
import { rangesCard } from "./ranges.js";
import { viewer } from "./viewer.js";

const ITEMS = 8;
const PREVIEW_CHARACTERS = 80;

export function insideTab(name) {
  const { look, stop } = looker(name);
  const orders = switcher(".segments", "Order", ORDERS, (order) => insideLink(name, order));
  const [taken, list] = [h("p.muted"), h("ul.picks")];
  const error = h("p.error", { role: "alert" });
  const empty = h(
    "section.card.empty",
    { hidden: "" },
    h("h2", "The buffer is empty"),
    h("p", "Its items appear here once there are some."),
  );
  const ranges = rangesCard(look);
  const detail = viewer(look, ({ id }) => {
    for (const pick of list.querySelectorAll("button")) {
      setAttribute(pick, "aria-current", pick.value === id || null);
    }
  });
  const browser = h("div.browser", card("", "Items", list), detail.element);
  const found = h("div.stack", { hidden: "" }, browser, ranges.element);
  let order;
  let [busy, rangesDue, retried] = [false, true, false];

  async function load() {
    if (busy) return;
    busy = true;
    const asked = order;
    try {
      const { items } = await look("items", { order, n: ITEMS });
      if (asked === order) show(items);
    } catch (failure) {
      setText(error, explain(failure));
    }
    busy = false;
    if (asked !== order) load();
  }

  function show(items) {
    setText(error, "");
    setText(taken, `As of ${clock(Date.now() / 1000)}`);
    setHidden(empty, items.length);
    setHidden(found, !items.length);
    list.replaceChildren(...items.map((item) => pick(item, () => detail.show(item))));
    if (!items.length) return;
    detail.show(items[0]);
    if (rangesDue) ranges.load();
    rangesDue = false;
  }

  function refresh() {
    rangesDue = true;
    load();
  }

  const again = h("button", { type: "button", onclick: refresh }, "Refresh");
  return {
    element: h("div.stack", h("div.toolbar", orders.element, again, taken), error, empty, found),
    navigate(route) {
      orders.choose((order = route.order));
      load();
    },
    show(_, { size }) {
      // Only once: a queue that keeps running dry must not be looked into every second.
      if (size && !empty.hidden && !retried) {
        retried = true;
        refresh();
      }
    },
    close() {
      stop();
      detail.close();
    },
  };
}

function pick({ id, priority, age, fields }, onclick) {
  const [first] = byInterest(fields);
  const text = first.missing ? `${first.name} is missing` : (first.text ?? first.note);
  const preview = first.picture ? null : text.slice(0, PREVIEW_CHARACTERS);
  const button = h(
    "button",
    { type: "button", value: id, onclick },
    first.picture && thumbnail(first),
    h(
      "span.lines",
      h("span", `Priority ${number(priority)}`),
      h("span.muted", age === null ? "from before the start" : `${duration(age)} old`),
      preview && h("span.preview", preview),
    ),
  );
  return h("li", button);
}
