// One item in full, and the way through its episode.

import { explain } from "../api.js";
import { h, setAttribute, setHidden, setText } from "../dom.js";
import { clock, duration, plural, precise } from "../format.js";
import { ALONE, episodeId, position } from "./episode.js";
import { byInterest, fieldList } from "./item.js";
import { card, facts } from "./parts.js";
import { valueView } from "./value.js";

const KEYS = { ArrowLeft: -1, ArrowRight: 1 };

/**
 * `onShow(item, stepped)` is told of each item that is shown, and whether a step led to it.
 * `onAbsent(error)` is told when the item that was asked for cannot be shown.
 */
export function viewer(looks, { onShow, onAbsent }) {
  const [about, body, where] = [facts(".numbers"), h("div"), h("p.position")];
  const [error, taken] = [h("p.error", { role: "alert" }), h("p.muted.taken")];
  const slider = h("input", { type: "range", min: 1, "aria-label": "Step of the episode" });
  const button = (label, glyph, move) =>
    h("button", { "aria-label": label, title: label, onclick: () => go(move) }, glyph);
  const [back, forth] = [button("Previous step", "←", -1), button("Next step", "→", 1)];
  const stepper = h("div.stepper", back, slider, forth);
  const contents = h("div", { hidden: "" }, taken, about.element, stepper, where, body);
  const element = card(".viewer", "Item", error, contents);
  let item = null;
  const values = [];
  // Steps asked for and not shown yet, and those of them that are under way.
  let [ahead, moving] = [0, 0];

  const lookUp = looks.channel(show, (failure) => {
    clear();
    setText(error, explain(failure));
    onAbsent(failure);
  });
  const steps = looks.channel(
    (reached) => {
      [ahead, moving] = [ahead - moving, 0];
      draw(reached, true);
      go(0);
    },
    (failure) => {
      ahead = moving = 0;
      slider.value = item.place.index + 1;
      setText(error, explain(failure));
    },
  );

  function go(move) {
    if (!item?.place) return;
    ahead += move;
    if (moving) return;
    ahead = moving = reachable(item.place, ahead);
    if (moving) steps.ask("item", { id: item.id, move: moving });
  }

  function stopLooking() {
    lookUp.cancel();
    steps.cancel();
    ahead = moving = 0;
  }

  function closeValues() {
    for (const value of values.splice(0)) value.close();
  }

  function clear() {
    item = null;
    closeValues();
    body.replaceChildren();
    setHidden(contents, true);
    setAttribute(element, "aria-busy", null);
  }

  function show(next) {
    stopLooking();
    draw(next, false);
  }

  function draw(next, stepped) {
    item = next;
    const { id, priority, times_sampled, age, place, rollout, fields, takenAt } = item;
    const inFull = (field) => {
      values.push(valueView(field, { looks, id, number: fields.indexOf(field) }));
      return values.at(-1).element;
    };
    closeValues();
    setText(error, "");
    setText(taken, `As of ${clock(takenAt)}`);
    setAttribute(element, "aria-busy", null);
    about.update({
      Id: id,
      Priority: precise(priority),
      Sampled: plural(times_sampled, "time"),
      Age: age === null ? "unknown: stored before the buffer was loaded" : duration(age),
      Episode: place ? (episodeId(place) ?? "incomplete") : "none",
      Group: rollout?.group ?? null,
      Version: rollout?.version ?? null,
      State: rollout?.state ?? null,
    });
    body.replaceChildren(fieldList(byInterest(fields), inFull));
    setHidden(contents, false);
    setHidden(stepper, !place);
    // Rollouts are whole in themselves, and nobody misses their episodes.
    setText(where, place ? position(place) : rollout ? "" : ALONE);
    if (place) {
      slider.max = place.length;
      slider.value = place.index + ahead + 1;
      // Not `disabled`, which would drop the focus.
      setAttribute(back, "aria-disabled", !reachable(place, -1));
      setAttribute(forth, "aria-disabled", !reachable(place, 1));
    }
    onShow(item, stepped);
  }

  function onKey(event) {
    const modified = event.altKey || event.ctrlKey || event.metaKey || event.shiftKey;
    // Controls and a table that scrolls have their own use for the arrows.
    if (modified || !KEYS[event.key] || !item?.place) return;
    if (event.target.closest("input, select, .scroller")) return;
    event.preventDefault();
    go(KEYS[event.key]);
  }

  slider.addEventListener("input", () => {
    if (item) go(slider.valueAsNumber - 1 - item.place.index - ahead);
  });
  document.addEventListener("keydown", onKey);
  return {
    element,
    show,
    /** `id` may be any text that a user pasted. */
    open(id) {
      stopLooking();
      // The item on the page stays until the next comes, but cannot be stepped from.
      item = null;
      setAttribute(element, "aria-busy", true);
      lookUp.ask("item", { id });
    },
    clear() {
      stopLooking();
      clear();
      setText(error, "");
    },
    close: () => document.removeEventListener("keydown", onKey),
  };
}

/** As much of a move as the episode allows. One that has not ended may have grown meanwhile. */
function reachable({ index, length, ended }, move) {
  return Math.min(Math.max(move, -index), ended ? length - 1 - index : Infinity);
}
