// One page of items, and the way to the other pages.

import { h, setAttribute, setHidden, setText } from "../dom.js";
import { clock, count, duration, number, plural } from "../format.js";
import { insideLink } from "../routes.js";
import { episodeId, step } from "./episode.js";
import { card } from "./parts.js";
import { thumbnail } from "./picture.js";

const TURNS = { "First page": "«", "Previous page": "‹", "Next page": "›", "Last page": "»" };
// Enough to tell the episodes of one page apart.
const EPISODE_DIGITS = 6;

/** `onPick(link)` is told of each click on an item, which is a link. */
export function listing(name, onPick) {
  const range = h("p.range", { role: "status" });
  const [taken, list] = [h("p.muted.taken"), h("ul.picks")];
  const turns = Object.entries(TURNS).map(([label, glyph]) =>
    h("a", { role: "link", "aria-label": label, title: label, tabindex: 0 }, glyph),
  );
  const pager = h("nav.pager", { "aria-label": "Pages" }, turns.slice(0, 2), range, turns.slice(2));
  const element = card(".listing", "Items", taken, pager, list);
  let openId = null;

  function mark(id) {
    openId = id;
    for (const link of list.querySelectorAll("a")) {
      setAttribute(link, "aria-current", link.dataset.id === id || null);
    }
  }

  function show(page, route) {
    const { items, previous, next, takenAt } = page;
    const places = [
      previous && {},
      previous && { before: previous },
      next && { after: next },
      next && { before: "end" },
    ];
    turns.forEach((turn, n) => {
      const link = places[n] && insideLink(name, { order: route.order, ...places[n] });
      setAttribute(turn, "href", link);
      setAttribute(turn, "aria-disabled", !link);
      setHidden(turn, page.offset === null);
    });
    setText(range, extent(page));
    setText(taken, `As of ${clock(takenAt)}`);
    const onclick = (event) => onPick(event.currentTarget);
    const link = (id) => ({ href: insideLink(name, { ...route, id }), "data-id": id, onclick });
    list.replaceChildren(...items.map((item) => h("li", h("a", link(item.id), row(item)))));
    setAttribute(element, "aria-busy", null);
    mark(openId);
  }

  return { element, show, mark, wait: () => setAttribute(element, "aria-busy", true) };
}

function extent({ items: { length }, offset, total, shard }) {
  const all = `${count(total)}${shard ? " on this shard" : ""}`;
  if (offset === null) return `${count(length)} at random of ${all}`;
  return `${count(offset + 1)}${length > 1 ? `–${count(offset + length)}` : ""} of ${all}`;
}

function row(item) {
  const { id, priority, times_sampled, age, field, preview } = item;
  const old = age === null ? "age unknown" : `${duration(age)} old`;
  return [
    item.thumbnail && thumbnail(item.thumbnail, field),
    h(
      "span.lines",
      h("span.ends", h("span.id", id), h("span.muted", old)),
      h("span", `Priority ${number(priority)} · sampled ${plural(times_sampled, "time")}`),
      h("span.muted.belonging", belonging(item)),
      preview !== null && h("span.preview", h("bdi", field), " ", h("bdi", preview)),
    ),
  ];
}

function belonging({ place, rollout }) {
  const episode = place && episodeId(place);
  const { group = null, version = null, state } = rollout ?? {};
  const parts = [
    place && step(place),
    episode && h("span.episode", `episode …${episode.slice(-EPISODE_DIGITS)}`),
    state,
    version !== null && `version ${version}`,
    group !== null && `group ${group}`,
  ].filter(Boolean);
  return parts.length ? parts.flatMap((part) => [" · ", part]).slice(1) : "No episode";
}
