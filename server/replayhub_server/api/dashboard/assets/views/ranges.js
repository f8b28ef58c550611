// Each field's range, and its values that are not finite.

import { explain } from "../api.js";
import { h, setHidden, setText } from "../dom.js";
import { clock, count, plural, precise } from "../format.js";
import { TEXT_TYPES } from "./item.js";
import { card, table } from "./parts.js";

export function rangesCard(looks) {
  const numbers = ["Minimum", "Mean", "Maximum", "NaN", "Infinite", "Items read"];
  const columns = { Field: "name", Type: "code" };
  for (const heading of numbers) columns[heading] = "num";
  const [list, error] = [table("Ranges of the fields", columns), h("p.error")];
  const note = h("p.muted");

  function show(report, failure) {
    list.update(report?.fields.map(row) ?? []);
    setHidden(list.element, !report);
    setText(note, report ? source(report) : "");
    setText(error, failure ? explain(failure) : "");
  }

  const reports = looks.channel(show, (failure) => show(null, failure));
  return {
    element: card(".ranges", "Fields", note, list.element, error),
    load() {
      show(null);
      reports.ask("fields");
    },
  };
}

function source({ fields, total, complete, takenAt }) {
  const items = `${plural(total, "item")} here at ${clock(takenAt)}`;
  const sentences = [
    complete
      ? `From the ${items}.`
      : `From some of the ${items}, chosen at random, so a rare NaN can be missed.`,
    complete &&
      fields.some(({ looked_at }) => looked_at < total) &&
      "Late fields that are not filled are left out.",
    fields.some(({ dtype }) => TEXT_TYPES.includes(dtype)) &&
      "For text, blobs and JSON, the figures are lengths in bytes.",
  ];
  return sentences.filter(Boolean).join(" ");
}

function row({ name, dtype, minimum, mean, maximum, nan, infinite, looked_at }) {
  // With nothing read, a count of 0 would pass for good news.
  const faults = (n) => ({ text: looked_at ? count(n) : precise(null), tone: n ? "bad" : null });
  const range = [minimum, mean, maximum].map(precise);
  return [name, dtype, ...range, faults(nan), faults(infinite), count(looked_at)];
}
