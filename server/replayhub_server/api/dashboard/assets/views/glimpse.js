// The newest item, fetched once and then on request: a look costs the server more than a poll.

import { explain } from "../api.js";
import { h, setText } from "../dom.js";
import { clock, plural } from "../format.js";
import { looker } from "../looker.js";
import { insideLink } from "../routes.js";
import { byInterest, fieldList } from "./item.js";
import { card } from "./parts.js";

export function glimpse(name) {
  const looks = looker(name, forget);
  const [body, taken, since] = [h("div"), h("span.muted"), h("p.muted.since")];
  // The page that the item came with, and whether an item was asked for since it was forgotten.
  let [page, asked] = [null, false];

  const newest = looks.channel(
    (answer) => {
      if (!answer.first) return forget();
      show(preview(answer.first), answer);
    },
    (error) => show(h("p.error", explain(error))),
  );

  function show(content, answer = null) {
    page = answer;
    body.replaceChildren(content);
    setText(taken, page && `${page.shard ? "on this shard " : ""}at ${clock(page.takenAt)}`);
    setText(since, "");
  }

  function load() {
    asked = true;
    newest.ask("items", { n: 1, first: true });
  }

  function forget() {
    newest.cancel();
    asked = false;
    show(h("p.muted", "There are no items here now."));
  }

  const actions = h(
    "div.actions",
    taken,
    h("button", { type: "button", onclick: load }, "Refresh"),
    h("a", { href: insideLink(name) }, "Browse"),
  );
  return {
    element: card(".glimpse", "Newest item", actions, h("div", since, body)),
    update({ summary, info }) {
      looks.polled(summary);
      if (!summary.size && (asked || !body.firstChild)) forget();
      else if (summary.size && !asked) {
        body.replaceChildren();
        load();
      }
      if (page) setText(since, changes(page, info));
    },
    close: looks.stop,
  };
}

function changes({ inserted, total }, info) {
  const stored = info.inserted - inserted;
  if (stored > 0) return `This was the newest then: ${plural(stored, "item")} came after it.`;
  // Below 0, the poll is older than the look.
  const removed = stored === 0 ? total - info.size : 0;
  return removed > 0 ? `It may be gone: ${plural(removed, "item")} left since then.` : "";
}

function preview(item) {
  const fields = byInterest(item.fields);
  return fieldList(fields.slice(0, fields[0].picture ? 1 : 3));
}
