// The cards without a chart.

import { h, setHidden, setText } from "../dom.js";
import { NONE, ago, bytes, count, duration, number, plural, shape } from "../format.js";
import { notYet } from "./origin.js";
import { card, facts, table } from "./parts.js";

// How long the server remembers a writer.
const REMEMBERED_SECONDS = 3600;
const PRIORITY_OPTIONS = ["alpha", "beta", "epsilon", "max_priority", "stratified"];
// The page says these elsewhere. A seed may be too long for JavaScript to hold exactly.
const HIDDEN_OPTIONS = ["kind", "durability", "journal_sync", "shard", "seed"];
const { compare } = new Intl.Collator("en", { numeric: true });
const byName = (a, b) => compare(a.name, b.name);

export function writersCard() {
  const columns = { Writer: "name", Envs: "num", "Items/s": "num", Items: "num", Heard: "num" };
  const [list, note] = [table("List of writers", columns), h("p.muted")];
  const elsewhere = h("p.muted", "A writer that is quiet here may be storing to another shard.");
  return {
    element: card(".writers", "Writers", list.element, note, elsewhere),
    update(detail) {
      const { now, writers, writer_count: total } = detail;
      // Those at work by name, since rows in the order of their last store never stand still.
      const states = Object.groupBy(writers, ({ state }) => state);
      for (const state of ["waiting", "active"]) states[state]?.sort(byName);
      const rows = Object.values(states).flat();
      list.update(rows.map((writer) => writerRow(writer, now)));
      setHidden(list.element, !writers.length);
      setHidden(elsewhere, !(detail.info.shard && states.quiet));
      const some = `${count(writers.length)} of ${plural(total, "writer")} are listed.`;
      setText(note, total > writers.length ? some : total ? "" : `${noWriter(detail)}.`);
    },
  };
}

function writerRow({ name, streams, rate, items, heard_at, state, waited }, now) {
  const heard = {
    waiting: { text: `waiting ${duration(Math.floor(waited))}`, tone: "warn" },
    quiet: { text: `quiet for ${duration(Math.floor(now - heard_at))}`, tone: "warn" },
  };
  const figures = [streams ? count(streams) : NONE, number(rate), count(items)];
  return [name, ...figures, heard[state] ?? ago(now - heard_at)];
}

function noWriter(detail) {
  if (detail.now - detail.began_at > REMEMBERED_SECONDS) return "None was heard in the last hour";
  return notYet(detail, "None has been heard yet");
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
      // The journal is then written at once, but reaches the disk a little later.
      const unsynced = sync && config.journal_sync !== "always" && !saving.unsaved;
      list.update({
        "Last snapshot": last ? ago(now - last.created_at) : "none",
        File: last && `${bytes(last.file_bytes)}, ${last.reason}`,
        Now: saving.progress,
        "A crash now": saving.unsaved ? "would lose changes" : "would lose nothing",
        "A power cut now": unsynced ? "may lose the last second" : null,
        Timer: saving.interval ? `every ${duration(saving.interval)}, after changes` : "off",
        Durability: config.durability + sync,
      });
    },
  };
}

export function optionsCard() {
  const list = facts(".facts.options");
  return {
    element: card("", "Options", list.element),
    update({ info: { config, delivery, rollouts } }) {
      const unused = [
        ...(delivery?.by_mass ? [] : PRIORITY_OPTIONS),
        ...(rollouts ? [] : ["group_timeout"]),
      ];
      const shown = Object.entries(config)
        .filter(([key, value]) => value !== null && ![...HIDDEN_OPTIONS, ...unused].includes(key))
        .map(([key, value]) => [key, typeof value === "string" ? value : JSON.stringify(value)]);
      list.update(Object.fromEntries(shown));
    },
  };
}
