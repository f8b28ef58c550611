// Where the groups stand, what is leased or dropped, and how the versions are spread.

import { h, keyedList, setHidden, setText } from "../dom.js";
import { count, plural, serial } from "../format.js";
import { card, facts } from "./parts.js";

// With more versions than rows, the last row holds all the older ones.
const VERSION_ROWS = 5;
const REASONS = {
  stale: "Stale",
  timeout: "Timed out",
  equal: "All equal",
  undeliverable: "Undeliverable",
};

/** Hidden for a buffer that has none of this. */
export function rolloutCards() {
  const cards = [progress(), handedOut(), reasons(), versions()];
  const element = h(
    "div.gauges",
    { hidden: "" },
    cards.map((one) => one.element),
  );
  return {
    element,
    update({ info }) {
      setHidden(element, !info.rollouts);
      if (info.rollouts) for (const one of cards) one.update(info);
    },
  };
}

/** The overview's numbers, from a summary's `rollouts`. */
export function rolloutNumbers(rollouts) {
  const { grouped, lowest_version: lowest, highest_version: highest } = rollouts;
  const unit = grouped ? "groups" : "items";
  const drops = Object.entries(rollouts.dropped)
    .filter(([, amount]) => amount)
    .map(([reason, amount]) => `${count(amount)} ${reason}`);
  return {
    "Open groups": grouped ? count(rollouts.open) : null,
    [`Unscored ${unit}`]: count(rollouts.unscored),
    [`Ready ${unit}`]: count(rollouts.ready),
    "Leases · uncommitted steps": `${count(rollouts.leases)} · ${count(rollouts.steps)}`,
    [`Dropped ${unit}`]: drops.join(", ") || "0",
    Versions: lowest === null ? null : range(lowest, highest),
  };
}

function range(lowest, highest) {
  return lowest === highest ? serial(lowest) : `${serial(lowest)} to ${serial(highest)}`;
}

/** `read(info)` returns `{rows, remark}`. The rows are pairs of a label and a count. */
function barCard(title, colour, read) {
  const [list, remark] = [h(`dl.bars.${colour}`), h("p.remark")];
  const fill = keyedList(
    list,
    ({ label }) => label,
    ({ label }) => {
      const [value, level] = [h("span"), h("span.level")];
      const track = h("span.track", { "aria-hidden": true }, level);
      return {
        element: h("div", h("dt", label), h("dd", track, value)),
        update({ amount, most }) {
          setText(value, count(amount));
          level.style.width = `${Math.ceil((100 * amount) / most)}%`;
        },
      };
    },
  );
  return {
    element: card(".rollouts", title, list, remark),
    update(info) {
      const reading = read(info);
      const most = Math.max(1, ...reading.rows.map(([, amount]) => amount));
      fill(reading.rows.map(([label, amount]) => ({ label, amount, most })));
      setText(remark, reading.remark);
    },
  };
}

function progress() {
  return barCard("Progress", "blue", ({ rollouts, config }) => {
    const lacking = Object.entries(rollouts.missing)
      .filter(([, items]) => items)
      .map(([name, items]) => `${name} is missing in ${plural(items, "item")}`);
    const unit = config.group_by ? `Groups of ${count(config.group_size)}` : "Items";
    return {
      rows: [
        ...(config.group_by ? [["Open", rollouts.open_groups]] : []),
        ["Unscored", rollouts.unscored_groups],
        ["Ready", rollouts.ready_groups],
      ],
      remark: [unit, ...lacking.slice(0, 3)].join(" · "),
    };
  });
}

function handedOut() {
  const list = facts();
  const holding = (n, items) => (n ? `${count(n)}, with ${plural(items, "item")}` : "0");
  return {
    element: card(".rollouts", "Leases and steps", list.element),
    update({ rollouts: { leases, leased_items, steps, step_items, committed_step: last } }) {
      list.update({
        Leases: holding(leases, leased_items),
        "Uncommitted steps": holding(steps, step_items),
        "Last committed step": last === null ? "none" : serial(last),
      });
    },
  };
}

function reasons() {
  return barCard("Drops", "violet", ({ dropped, dropped_items: items, config }) => ({
    rows: Object.entries(REASONS).map(([reason, label]) => [label, dropped[reason] ?? 0]),
    remark: config.group_by ? `Groups · ${plural(items, "item")} in all` : "Items",
  }));
}

function versions() {
  return barCard("Versions", "teal", ({ rollouts: { versions }, config, size }) => {
    if (!versions) return { rows: [], remark: size ? "The items have no version" : "No items" };
    const rows = versions.counts.map(([version, items]) => [serial(version), items]).reverse();
    if (rows.length > VERSION_ROWS) {
      const older = rows.splice(VERSION_ROWS - 1);
      rows.push(["Older", older.reduce((sum, [, items]) => sum + items, 0)]);
    }
    const least = config.min_version ?? null;
    const limit = least === null ? "" : ` · min_version is ${serial(least)}`;
    return { rows, remark: `Items by version, ${range(versions.lowest, versions.highest)}${limit}` };
  });
}
