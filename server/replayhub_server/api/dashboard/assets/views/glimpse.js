// The newest item, fetched once and then on request: a look costs the server more than a poll.

import { explain, looker } from "../api.js";
import { h, setText } from "../dom.js";
import { clock } from "../format.js";
import { insideLink } from "../routes.js";
import { byInterest, fieldList } from "./item.js";
import { card } from "./parts.js";

export function glimpse(name) {
  const { look, stop } = looker(name);
  const [body, taken] = [h("div"), h("span.muted")];
  let [asked, busy] = [false, false];

  async function load() {
    if (busy) return;
    asked = busy = true;
    try {
      const [item] = (await look("items", { n: 1 })).items;
      if (item) show(byInterest(item.fields));
      else showEmpty();
    } catch (error) {
      setText(taken, "");
      body.replaceChildren(h("p.error", explain(error)));
    }
    busy = false;
  }

  function show(fields) {
    body.replaceChildren(fieldList(fields.slice(0, fields[0].picture ? 1 : 3)));
    setText(taken, `at ${clock(Date.now() / 1000)}`);
  }

  function showEmpty() {
    body.replaceChildren(h("p.muted", "The buffer was empty."));
    setText(taken, `at ${clock(Date.now() / 1000)}`);
  }

  const actions = h(
    "div.actions",
    taken,
    h("button", { type: "button", onclick: load }, "Refresh"),
    h("a", { href: insideLink(name) }, "More items"),
  );
  return {
    element: card(".glimpse", "Newest item", actions, body),
    update({ summary }) {
      if (asked) return;
      if (summary.size) load();
      else if (!body.firstChild) body.append(h("p.muted", "The buffer is empty."));
    },
    close: stop,
  };
}
