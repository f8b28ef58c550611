// The tab that browses a buffer's items. The address says which page and which item it shows.

import { explain } from "../api.js";
import { h, setHidden, setText } from "../dom.js";
import { looker } from "../looker.js";
import { ORDERS, currentRoute, insideLink } from "../routes.js";
import { listing } from "./listing.js";
import { rangesCard } from "./ranges.js";
import { viewer } from "./viewer.js";

// Browsers refuse to change the address as often as a held key repeats.
const ADDRESS_MS = 150;
// An item that begins nearer than this to the window's lower edge is scrolled to.
const IN_VIEW_PX = 200;

export function insideTab(name) {
  const looks = looker(name, onReplaced);
  const { toolbar, orders, idInput } = controls(name, { refresh, navigate });
  const error = h("p.error", { role: "alert" });
  const emptyTitle = h("h2");
  const empty = h(
    "section.card.empty",
    { hidden: "" },
    emptyTitle,
    h("p", "Its items appear here once there are some."),
  );
  const ranges = rangesCard(looks);
  // A link to the present address would do nothing by itself.
  const list = listing(name, (link) => link.hash === location.hash && navigate());
  const detail = viewer(looks, { onShow, onAbsent });
  const pages = looks.channel(showPage, (failure) => {
    page = null;
    setText(error, explain(failure));
    if (!route.id) detail.clear();
    arrange();
  });
  // `page` is null until it has come, and after a failure.
  let [route, page] = [null, null];
  // Whether the open item was just chosen, and whether it is from before the contents changed.
  let [chosen, outdated] = [false, false];
  let [loading, rangesDue] = [false, true];
  let addressTimer;

  function navigate() {
    const before = route;
    // Not the route that is passed in, which knows nothing of `rewriteAddress`.
    route = currentRoute();
    clearTimeout(addressTimer);
    orders.value = route.order;
    const turned = ["order", "after", "before"].some((key) => route[key] !== before?.[key]);
    if (turned || loading || !page || (!route.id && !page.first)) loadPage();
    else if (!route.id) showFirst();
    [chosen, outdated] = [Boolean(route.id), false];
    if (route.id) detail.open(route.id);
    if (route.id !== idInput.value) idInput.value = "";
  }

  function loadPage() {
    const { order, after, before, id } = route;
    loading = true;
    list.wait();
    pages.ask("items", { order, after, before, first: !id });
  }

  function showPage(answer) {
    [page, loading] = [answer, false];
    setText(error, "");
    setText(emptyTitle, page.shard ? "This shard is empty" : "The buffer is empty");
    list.show(page, route);
    if (!route.id) showFirst();
    if (rangesDue && page.total) ranges.load();
    rangesDue = !page.total;
    arrange();
  }

  function showFirst() {
    if (page.first) detail.show({ ...page.first, takenAt: page.takenAt });
    else detail.clear();
  }

  function arrange() {
    setHidden(empty, page?.total !== 0);
    setHidden(list.element, !page?.total);
    setHidden(ranges.element, !page?.total);
    setHidden(detail.element, !page?.total && !route.id);
    reveal();
  }

  function onShow({ id }, stepped) {
    outdated = false;
    list.mark(id);
    if (stepped || route.id) rewriteAddress(id);
    arrange();
  }

  function onAbsent({ status }) {
    list.mark(null);
    if (outdated && status === 404) {
      rewriteAddress(null);
      detail.clear();
      loadPage();
    }
    arrange();
  }

  /** On a phone the item is below the list, so it waits for both. */
  function reveal() {
    if (!chosen || (loading && !error.textContent) || detail.element.ariaBusy) return;
    chosen = false;
    const { top } = detail.element.getBoundingClientRect();
    if (top < 0 || top > innerHeight - IN_VIEW_PX) detail.element.scrollIntoView();
  }

  /** Without a new entry in the history, so that "back" does not retrace a whole episode. */
  function rewriteAddress(id) {
    route = { ...route, id };
    const [from, to] = [location.hash, insideLink(name, route)];
    const rewrite = () => location.hash === from && history.replaceState(null, "", to);
    clearTimeout(addressTimer);
    addressTimer = setTimeout(rewrite, ADDRESS_MS);
  }

  function refresh() {
    rangesDue = true;
    loadPage();
    if (route.id) detail.open(route.id);
  }

  function onReplaced() {
    page = null;
    outdated = true;
    detail.clear();
    arrange();
    refresh();
  }

  const browser = h("div.browser", list.element, detail.element);
  for (const card of [list, detail, ranges]) setHidden(card.element, true);
  return {
    element: h("div.stack", toolbar, error, empty, browser, ranges.element),
    navigate,
    show(_, summary) {
      looks.polled(summary);
      // Looking into an empty buffer costs nothing, so a queue may run dry as often as it likes.
      if (summary.size && page?.total === 0 && !loading) loadPage();
    },
    close() {
      clearTimeout(addressTimer);
      looks.stop();
      detail.close();
    },
  };
}

function controls(name, { refresh, navigate }) {
  const onchange = () => location.assign(insideLink(name, { order: orders.value }));
  const orders = h(
    "select",
    { "aria-label": "Order", onchange },
    Object.entries(ORDERS).map(([value, label]) => h("option", { value }, label)),
  );
  const idInput = h("input", {
    type: "text",
    "aria-label": "Item id",
    placeholder: "Item id",
    autocomplete: "off",
    spellcheck: false,
    required: "",
  });

  function onsubmit(event) {
    event.preventDefault();
    const [route, id] = [currentRoute(), idInput.value];
    if (id === route.id) navigate();
    else location.assign(insideLink(name, { ...route, id }));
  }

  const again = h("button", { type: "button", onclick: refresh }, "Refresh");
  const form = h("form.look-up", { role: "search", onsubmit }, idInput, h("button", "Look up"));
  return { toolbar: h("div.toolbar.item-controls", orders, again, form), orders, idInput };
}
