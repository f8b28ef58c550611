// One item in full, and the way through its episode.

import { explain } from "../api.js";
import { h, setAttribute, setHidden, setText } from "../dom.js";
import { count, duration, plural, precise } from "../format.js";
import { byInterest, fieldList } from "./item.js";
import { card, facts } from "./parts.js";

const KEYS = { ArrowLeft: -1, ArrowRight: 1 };

/** `onShow(item)` is told of each item that is shown. */
export function viewer(look, onShow) {
  const [about, body, position] = [facts(".numbers"), h("div"), h("p.position")];
  const error = h("p.error", { role: "alert" });
  const slider = h("input", { type: "range", min: 1, "aria-label": "Step of the episode" });
  const button = (label, glyph, move) =>
    h("button", { "aria-label": label, title: label, onclick: () => go(move) }, glyph);
  const [back, forth] = [button("Previous step", "←", -1), button("Next step", "→", 1)];
  const stepper = h("div.stepper", back, slider, forth, position);
  let item = null;
  // Steps asked for and not shown yet. They add up while a request is under way.
  let ahead = 0;
  let busy = false;

  async function go(move) {
    if (!item?.place) return;
    ahead += move;
    if (busy) return;
    busy = true;
    while (item.place && (ahead = reachable(item.place, ahead))) {
      const [from, asked] = [item, ahead];
      try {
        const reached = await look("step", { id: from.id, move: asked });
        if (item !== from) continue;
        ahead -= asked;
        draw(reached);
      } catch (failure) {
        if (item !== from) continue;
        ahead = 0;
        slider.value = from.place.index + 1;
        setText(error, explain(failure));
      }
    }
    busy = false;
  }

  function draw(next) {
    item = next;
    const { id, priority, times_sampled, age, place, fields } = item;
    setText(error, "");
    about.update({
      Priority: priority === null ? "not finite" : precise(priority),
      Sampled: plural(times_sampled, "time"),
      Age: age === null ? "before the server's start" : duration(age),
      Id: id,
    });
    body.replaceChildren(fieldList(byInterest(fields)));
    setHidden(stepper, !place);
    if (place) {
      setText(position, where(place));
      slider.max = place.length;
      slider.value = place.index + ahead + 1;
      // Not `disabled`, which would drop the focus.
      setAttribute(back, "aria-disabled", !reachable(place, -1));
      setAttribute(forth, "aria-disabled", !reachable(place, 1));
    }
    onShow(item);
  }

  function onKey(event) {
    const modified = event.altKey || event.ctrlKey || event.metaKey || event.shiftKey;
    // The slider and a table that scrolls have their own use for the arrows.
    if (modified || !KEYS[event.key] || !item?.place) return;
    if (event.target.closest("input, .scroller")) return;
    event.preventDefault();
    go(KEYS[event.key]);
  }

  slider.addEventListener("input", () => go(slider.valueAsNumber - 1 - item.place.index - ahead));
  document.addEventListener("keydown", onKey);
  return {
    element: card(".viewer", "Item", about.element, stepper, error, body),
    show(next) {
      ahead = 0;
      draw(next);
    },
    close: () => document.removeEventListener("keydown", onKey),
  };
}

function where({ index, length, whole, clipped, number }) {
  if (clipped) return `${number ? `Step ${count(number)}` : "A step"} of a long episode`;
  const step = `Step ${count(index + 1)} of ${count(length)}`;
  return whole ? step : `${step} (episode unfinished or cut)`;
}

/** As much of a move as the episode allows. One that is not whole may have grown meanwhile. */
function reachable({ index, length, whole }, move) {
  return Math.min(Math.max(move, -index), whole ? length - 1 - index : Infinity);
}
