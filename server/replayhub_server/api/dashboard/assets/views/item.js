// The fields of one item.

import { h } from "../dom.js";
import { shape } from "../format.js";
import { filmstrip } from "./picture.js";
import { valueStart } from "./value.js";

export const TEXT_TYPES = ["str", "bytes", "json"];
// A number shares a row with others, unless its name is longer than this.
const SHORT_CHARACTERS = 20;

/** Pictures first, then the larger values, and an observation before the one that follows it. */
export function byInterest(fields) {
  const size = (field) => (field.picture ? 0 : isShort(field) ? 4 : 2);
  const rank = (field) => size(field) + /^next([._]|$)/.test(field.name);
  return fields.toSorted((a, b) => rank(a) - rank(b));
}

/** `inFull(field)` gives the element for a field that is more than one number. */
export function fieldList(fields, inFull = start) {
  return h(
    "dl.fields",
    fields.map((field) => fieldEntry(field, isNumber(field) ? start : inFull)),
  );
}

const start = ({ value }) => value && valueStart(value);
const isNumber = ({ dtype, shape: axes }) => !axes.length && !TEXT_TYPES.includes(dtype);

// By its type, so that a field stays in its place from one step to the next.
const isShort = (field) => isNumber(field) && field.name.length <= SHORT_CHARACTERS;

function fieldEntry(field, written) {
  const { name, dtype, shape: axes, value, picture, note, missing } = field;
  const type = axes.length ? `${dtype} ${shape(axes)}` : dtype;
  const drawn = [picture && filmstrip(field), note && h("p.muted", note)];
  const text = missing ? h("p.muted", "missing") : written(field);
  return h(
    isShort(field) ? "div" : "div.wide",
    h("dt", h("bdi", name), " ", h("span.type", type)),
    // A picture that comes with its value is most likely of tokens.
    h("dd", value ? [text, ...drawn] : [...drawn, text]),
  );
}
