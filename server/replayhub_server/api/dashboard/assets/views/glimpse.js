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
      body.replaceChildren(item ? preview(item) : h("p.muted", "The buffer was empty."));
      setText(taken, `at ${clock(Date.now() / 1000)}`);
    } catch (error) {
      setText(taken, "");
      body.replaceChildren(h("p.error", explain(error)));
    }
    busy = false;
  }

  const actions = h(
    "div.actions",
    taken,
    h("button", { type: "button", onclick: load }, "Refresh"),
    h("a", { href: insideLink(name) }, "Browse"),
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

function preview(item) {
  const fields = byInterest(item.fields);
  return fieldList(fields.slice(0, fields[0].picture ? 1 : 3));
}
