// Each field's range, and its values that are not finite.

import { explain } from "../api.js";
import { h, setHidden, setText } from "../dom.js";
import { count, precise } from "../format.js";
import { card, table } from "./parts.js";

export function rangesCard(look) {
  const numbers = ["Minimum", "Mean", "Maximum", "NaN", "Infinite", "Items read"];
  const columns = { Field: "name", Type: "code" };
  for (const heading of numbers) columns[heading] = "num";
  const [list, error] = [table("Ranges of the fields", columns), h("p.error")];
  const note = h("p.muted", "From a random sample. Of text and blobs, the lengths in bytes.");
  return {
    element: card(".ranges", "Fields", note, list.element, error),
    async load() {
      try {
        list.update((await look("fields")).fields.map(row));
        setText(error, "");
      } catch (failure) {
        setText(error, explain(failure));
      }
      setHidden(list.element, error.textContent);
    },
  };
}

function row({ name, dtype, minimum, mean, maximum, nan, infinite, looked_at }) {
  // With nothing read, a count of 0 would pass for good news.
  const faults = (n) => ({ text: looked_at ? count(n) : precise(null), tone: n ? "bad" : null });
  const range = [minimum, mean, maximum].map(precise);
  return [name, dtype, ...range, faults(nan), faults(infinite), count(looked_at)];
}
