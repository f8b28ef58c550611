// Pieces that several views use.

import { h, keyedList, setAttribute, setHidden, setText } from "../dom.js";
import { percent } from "../format.js";
import { itemLink } from "../routes.js";
import { getToken } from "../token.js";

const STATES = { active: "Active", idle: "Idle", waiting: "Waiting", problem: "Problem" };

export function card(selector, title, ...children) {
  return h(`section.card${selector}`, { "aria-label": title }, h("h2", title), ...children);
}

/** Who waits for what, and what is wrong. */
export function status() {
  const [badge, sentence, problems] = [h("span.badge"), h("p.sentence"), h("ul.problems")];
  const listProblems = keyedList(problems, String, (problem) => ({
    element: h("li", problem.replace(/[^?]$/u, "$&.")),
  }));
  const link = h("a.named-item");
  const element = h("div.status", badge, h("div", sentence, link, problems));
  return {
    element,
    badge,
    update(summary) {
      setAttribute(element, "data-state", summary.state);
      setText(badge, STATES[summary.state]);
      setText(sentence, summary.sentence);
      listProblems(summary.warnings.slice(1));
      setHidden(link, !summary.item);
      if (!summary.item) return;
      setText(link, `Open item ${summary.item}`);
      setAttribute(link, "href", itemLink(summary.name, summary.item));
    },
  };
}

/** Follows a count of items, which does not show that a buffer is full by its bytes. */
export function byBytes({ max_bytes_share: share }) {
  return share === null ? "" : ` · ${percent(share)} of max_bytes`;
}

/** Links of which one is the current. `choices` maps keys to labels. */
export function switcher(selector, label, choices, linkTo) {
  const links = Object.entries(choices).map(([key, text]) => [
    key,
    h("a", { href: linkTo(key) }, text),
  ]);
  return {
    element: h(
      `nav${selector}`,
      { "aria-label": label },
      links.map(([, link]) => link),
    ),
    choose(chosen) {
      for (const [key, link] of links) setAttribute(link, "aria-current", key === chosen || null);
    },
  };
}

/** Terms and their values. `update` takes an object, and leaves out the values that are null. */
export function facts(selector = ".facts") {
  const element = h(`dl${selector}`);
  const fill = keyedList(
    element,
    ([term]) => term,
    ([term]) => {
      const value = h("dd");
      return {
        element: h("div", h("dt", term), value),
        update: ([, text]) => setText(value, text),
      };
    },
  );
  const update = (values) => fill(Object.entries(values).filter(([, text]) => text !== null));
  return { element, update };
}

/**
 * `columns` maps headings to the class of their cells. `update` takes rows of texts, which their
 * first cell tells apart. A cell may be `{text, tone}`.
 */
export function table(label, columns) {
  const kinds = Object.values(columns);
  const heading = ([text, kind]) => h(`th.${kind}`, { scope: "col" }, text);
  const head = h("thead", h("tr", Object.entries(columns).map(heading)));
  const body = h("tbody");
  const update = keyedList(
    body,
    ([first]) => first,
    () => {
      const cells = kinds.map((kind, n) =>
        n ? h(`td.${kind}`) : h(`th.${kind}`, { scope: "row" }),
      );
      return {
        element: h("tr", cells),
        update: (row) =>
          row.forEach((cell, n) => {
            setText(cells[n], cell.text ?? cell);
            setAttribute(cells[n], "data-tone", cell.tone ?? null);
          }),
      };
    },
  );
  // It may scroll, which a keyboard can do only with the focus.
  const region = { role: "group", "aria-label": label, tabindex: 0 };
  return { element: h("div.scroller", region, h("table", head, body)), update };
}

/** Python that connects to this server, and goes on with these lines. */
export function snippet(...lines) {
  const url = JSON.stringify(new URL(".", location.href).href.replace(/\/$/, ""));
  const remark = getToken() ? "  # reads REPLAYHUB_TOKEN" : "";
  const client = `client = replayhub.Client(${url})${remark}`;
  return h("pre.snippet", { tabindex: 0 }, ["import replayhub", "", client, ...lines].join("\n"));
}
