// One buffer: its name and its status sentence, above one of two tabs.
//
// A tab has an `element`, `navigate(route)`, `show(data, summary)` and `close()`.

import { paths } from "../api.js";
import { h, setHidden, setText } from "../dom.js";
import { activityLink, insideLink } from "../routes.js";
import { activityTab } from "./activity.js";
import { insideTab } from "./inside.js";
import { status, switcher } from "./parts.js";

const TABS = { activity: "Activity", inside: "Look inside" };

export function bufferView(name) {
  const [kind, state] = [h("span.chip"), status()];
  // The sentence changes too often to be read aloud each time.
  state.badge.role = "status";
  const linkTo = (key) => (key === "inside" ? insideLink(name) : activityLink(name));
  const tabs = switcher(".tabs", "Views of this buffer", TABS, linkTo);
  const banner = h("div.card.banner", { hidden: "" }, state.element);
  const [absence, advice] = [h("h2"), h("p")];
  const back = h("a", { href: "#/" }, "See all buffers");
  const absent = h("section.card.empty", { hidden: "" }, absence, advice, back);
  const crumb = h("a.crumb", { href: "#/" }, "Buffers");
  const heading = h("div.heading", crumb, h("h1", name), kind, tabs.element);
  const element = h("div.stack", heading, banner, absent);
  let route, tab;
  let [missing, seen] = [false, false];

  function closeTab() {
    tab?.close();
    tab?.element.remove();
    tab = null;
  }

  function showAbsence(title, text) {
    closeTab();
    setText(absence, title);
    setText(advice, text);
  }

  function show(data) {
    const summary = data.summary ?? data.buffers.find((buffer) => buffer.name === name);
    missing = !summary;
    setHidden(banner, missing);
    setHidden(absent, summary?.loaded);
    setHidden(tabs.element, !summary?.loaded);
    setText(kind, summary?.kind ?? "");
    if (missing) {
      // It may have been deleted, or the server may have started again with another data folder.
      const title = seen ? "This buffer is gone" : "There is no such buffer";
      return showAbsence(title, "If one is created with this name, it appears here.");
    }
    seen = true;
    state.update(summary);
    if (!summary.loaded && summary.state === "waiting") {
      return showAbsence("This buffer is being loaded", "It appears here once that is done.");
    }
    if (!summary.loaded) {
      const text = "Its items cannot be read or counted. The server's log has the details.";
      return showAbsence("This buffer is not loaded", text);
    }
    // It has just come back, and the next poll brings its details.
    if (!route.inside && !data.summary) return;
    if (!tab) {
      tab = route.inside ? insideTab(name) : activityTab(name);
      element.append(tab.element);
      tab.navigate(route);
    }
    tab.show(data, summary);
  }

  return {
    name,
    element,
    show,
    close: closeTab,
    // The overview has the sentence too, and tells without an error whether the buffer exists.
    path: () => (missing || route.inside ? paths.overview : paths.detail(name, route.span)),
    navigate(next) {
      if (next.inside !== route?.inside) closeTab();
      route = next;
      tabs.choose(route.inside ? "inside" : "activity");
      tab?.navigate(route);
    },
    refused({ status }) {
      if (missing || ![400, 404].includes(status)) return false;
      return (missing = true);
    },
  };
}
