// The fields of one item.

import { h, marked } from "../dom.js";
import { shape } from "../format.js";
import { filmstrip } from "./picture.js";

// Shorter values share a row.
const SHORT_CHARACTERS = 20;

/** Pictures first, then the larger values, and an observation before the one that follows it. */
export function byInterest(fields) {
  const size = (field) => (field.picture ? 0 : isShort(field) ? 4 : 2);
  const rank = (field) => size(field) + /^next([._]|$)/.test(field.name);
  return fields.toSorted((a, b) => rank(a) - rank(b));
}

export function fieldList(fields) {
  return h("dl.fields", fields.map(fieldEntry));
}

// By its type, so that a field stays in its place from one step to the next.
function isShort({ name, dtype, shape: axes }) {
  return !axes.length && !["str", "bytes", "json"].includes(dtype) && name.length <= SHORT_CHARACTERS;
}

function fieldEntry(field) {
  const { name, dtype, shape: axes, text, picture, note, missing } = field;
  const type = axes.length ? `${dtype} ${shape(axes)}` : dtype;
  return h(
    isShort(field) ? "div" : "div.wide",
    h("dt", h("bdi", name), " ", h("span.type", type)),
    h(
      "dd",
      missing && h("p.muted", "missing"),
      picture && filmstrip(field),
      text === "" ? h("p.muted", "empty") : text && h("pre.stored", marked(text)),
      note && h("p.muted", note),
    ),
  );
}
