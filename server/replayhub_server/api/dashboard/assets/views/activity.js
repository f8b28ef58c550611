// The tab that follows a buffer's traffic.

import { h, setHidden, setText } from "../dom.js";
import { SPANS, activityLink } from "../routes.js";
import { gauges } from "./gauges.js";
import { glimpse } from "./glimpse.js";
import { beginning } from "./origin.js";
import { snippet, switcher } from "./parts.js";
import { optionsCard, savingCard, schemaCard, writersCard } from "./records.js";
import { rolloutCards } from "./rollouts.js";
import { shardNote } from "./shards.js";

const SPAN_NOTES = {
  recent: () => "The last 10 minutes and 600 episodes, at most",
  run: (detail) => `Since ${beginning(detail)}`,
};

export function activityTab(name) {
  const spans = switcher(".segments", "Time span", SPANS, (span) => activityLink(name, span));
  const spanNote = h("p.muted");
  const [nothing, unsaved] = [h("h2"), h("p")];
  const example = [
    h("p", "An actor stores its steps like this."),
    snippet(
      `with client.buffer(${JSON.stringify(name)}).writer() as writer:`,
      '    writer.add({"obs": obs, "action": action, "reward": reward})',
    ),
  ];
  const unused = h("section.card.empty", nothing, unsaved, example);
  const [shards, rollouts, charts] = [shardNote(name), rolloutCards(), gauges()];
  const pair = [glimpse(name), writersCard()];
  const records = [schemaCard(), savingCard(), optionsCard()];
  const cards = [shards, rollouts, ...charts, ...pair, ...records];
  const grid = (selector, members) =>
    h(
      selector,
      members.map((member) => member.element),
    );
  const traffic = h(
    "div.stack",
    rollouts.element,
    h("div.toolbar", spans.element, spanNote),
    grid("div.gauges", charts),
    grid("div.pair", pair),
  );
  let span;
  return {
    element: h("div.stack", shards.element, unused, traffic, grid("div.records", records)),
    navigate(route) {
      spans.choose((span = route.span));
      for (const chart of charts) chart.reset?.();
    },
    show(detail) {
      const used = detail.info.inserted || detail.info.size || detail.writer_count;
      const restarted = detail.origin === "restart";
      const when = restarted ? `since ${beginning(detail)}` : "yet";
      const { shard } = detail.info;
      setText(nothing, `Nothing has been stored${shard ? " on this shard" : ""} ${when}`);
      // It connects to this server alone.
      for (const part of example) setHidden(part, shard);
      const mayHaveLost = restarted && detail.info.config.durability !== "journal";
      setText(unsaved, mayHaveLost ? "Any items from before that were not saved." : "");
      setText(spanNote, SPAN_NOTES[span](detail));
      setHidden(unused, used);
      setHidden(traffic, !used);
      for (const card of cards) card.update(detail);
    },
    close() {
      for (const card of cards) card.close?.();
    },
  };
}
