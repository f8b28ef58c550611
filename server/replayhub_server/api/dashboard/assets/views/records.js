// The cards without a chart.

import { h, setHidden, setText } from "../dom.js";
import { NONE, ago, bytes, count, duration, number, plural, shape } from "../format.js";
import { card, facts, table } from "./parts.js";

const SILENT_SECONDS = 10;
const PRIORITY_OPTIONS = ["alpha", "beta", "epsilon", "max_priority", "stratified"];
// The page says these elsewhere. A seed may be too long for JavaScript to hold exactly.
const HIDDEN_OPTIONS = ["kind", "durability", "journal_sync", "seed"];
const byName = new Intl.Collator("en", { numeric: true }).compare;

export function writersCard() {
  const columns = { Writer: "name", Envs: "num", "Items/s": "num", Items: "num", Heard: "num" };
  const [list, note] = [table("List of writers", columns), h("p.muted")];
  return {
    element: card(".writers", "Writers", list.element, note),
    update({ now, writers, writer_count }) {
      // By name, since rows in the order of their last store would never stand still.
      const sorted = writers.toSorted((a, b) => byName(a.name, b.name));
      list.update(
        sorted.map(({ name, streams, rate, items, heard_at, waiting }) => {
          const silence = now - heard_at;
          // Any store is in flight for a moment.
          const held = waiting && silence >= 1;
          const heard = {
            text: held ? `waiting ${duration(Math.floor(silence))}` : ago(silence),
            tone: held || silence > SILENT_SECONDS ? "warn" : null,
          };
          return [name, streams ? count(streams) : NONE, number(rate), count(items), heard];
        }),
      );
      setHidden(list.element, !writers.length);
      const some = `The ${writers.length} heard last, of ${plural(writer_count, "writer")}.`;
      const none = writers.length ? "" : "No writer was heard in the last hour.";
      setText(note, writer_count > writers.length ? some : none);
    },
  };
}

export function schemaCard() {
  const list = table("List of fields", { Field: "name", Type: "code", Shape: "code" });
  const note = h("p.muted", "The first item will set the fields.");
  let shown;
  return {
    element: card("", "Schema", list.element, note),
    update({ info: { schema } }) {
      const fingerprint = JSON.stringify(schema);
      if (fingerprint === shown) return;
      shown = fingerprint;
      const type = (field) => field.dtype + (field.late ? ", late" : "");
      list.update((schema ?? []).map((f) => [f.path.join("."), type(f), shape(f.shape)]));
      setHidden(list.element, !schema);
      setHidden(note, schema);
    },
  };
}

export function savingCard() {
  const list = facts();
  return {
    element: card("", "Snapshots", list.element),
    update({ now, saving, info: { config, last_snapshot: last } }) {
      const sync = config.durability === "journal" ? ` (sync: ${config.journal_sync})` : "";
      list.update({
        "Last snapshot": last ? ago(now - last.created_at) : "none yet",
        File: last && `${bytes(last.file_bytes)}, ${last.reason}`,
        Now: saving.progress,
        "A crash now": saving.unsaved ? "would lose changes" : "would lose nothing",
        Timer: saving.interval ? `every ${duration(saving.interval)}` : "off",
        Durability: config.durability + sync,
      });
    },
  };
}

export function optionsCard() {
  const list = facts(".facts.options");
  return {
    element: card("", "Options", list.element),
    update({ info: { config, delivery } }) {
      const unused = delivery?.by_mass ? [] : PRIORITY_OPTIONS;
      const shown = Object.entries(config)
        .filter(([key, value]) => value !== null && ![...HIDDEN_OPTIONS, ...unused].includes(key))
        .map(([key, value]) => [key, typeof value === "string" ? value : JSON.stringify(value)]);
      list.update(Object.fromEntries(shown));
    },
  };
}
