// The cards with a number, a remark and a chart.

import { histogram } from "../charts/histogram.js";
import { timeline } from "../charts/timeline.js";
import { h, setAttribute, setHidden, setText } from "../dom.js";
import {
  NONE,
  ago,
  brief,
  bytes,
  count,
  duration,
  number,
  percent,
  plural,
  scientific,
} from "../format.js";
import { beginning, notYet } from "./origin.js";
import { byBytes, card } from "./parts.js";

const AGE_MARKS = [0.001, 0.01, 0.1, 1, 10, 60, 600, 3600, 21600, 86400, 864000, 8640000];
const POWERS_OF_TWO = Array.from({ length: 50 }, (_, n) => 2 ** n);
const WHOLE_STEPS = Array.from({ length: 10 }, (_, n) => [1, 2, 5].map((k) => k * 10 ** n)).flat();

export function gauges() {
  const makers = [stored, sampled, replayRatio, episodeReturn, ages, priorities, fill, memory];
  return makers.map((make) => make());
}

/** `read(detail)` updates the chart, and returns `{value, unit, remark, warn, noLegend}`. */
function gauge(title, chart, read, keys = []) {
  const [value, unit, remark] = [h("span.value"), h("span.unit"), h("p.remark")];
  const legend = h(
    "p.legend",
    { "aria-hidden": true },
    keys.map((key) => h(`span.${key.colour}${key.faint ? ".faint" : ""}`, key.name)),
  );
  return {
    ...chart,
    element: card(".gauge", title, legend, h("p.reading", value, " ", unit), remark, chart.element),
    update(detail) {
      const reading = read(detail);
      setText(value, reading.value);
      setText(unit, reading.value === NONE ? "" : (reading.unit ?? ""));
      setHidden(legend, reading.noLegend);
      setText(remark, reading.remark ?? "");
      setAttribute(remark, "data-tone", reading.warn ? "warn" : null);
    },
  };
}

/** A gauge of one column of the history. */
function trend(title, column, { colour, ...options }, read) {
  const lines = [{ name: title, colour, filled: true }];
  const chart = timeline({ lines, empty: () => "No history yet", ...options });
  return gauge(title, chart, (detail) => {
    chart.update(detail.now, detail.history.time, detail.history[column]);
    return read(detail);
  });
}

function stored() {
  return trend("Stored", "store_rate", { colour: "blue" }, ({ summary, info }) => {
    const quiet = summary.quiet_writers ? `, ${count(summary.quiet_writers)} quiet` : "";
    return {
      value: number(summary.store_rate),
      unit: "items/s",
      remark: `${count(info.inserted)} in all · ${plural(summary.writers, "active writer")}${quiet}`,
    };
  });
}

function sampled() {
  return trend("Sampled", "sample_rate", { colour: "teal" }, ({ summary, info }) => ({
    value: number(summary.sample_rate),
    unit: "items/s",
    remark: `${count(info.sampled)} in all`,
  }));
}

function replayRatio() {
  const options = { colour: "teal", empty: () => "No stores to compare with" };
  return trend("Replay ratio", "replay_ratio", options, ({ summary, info }) => {
    const limit = info.config.samples_per_insert;
    const whole = info.shard ? " over all shards" : "";
    const limiter = limit ? `The limiter aims at ${number(limit)}${whole}` : "No limiter";
    const value = number(summary.replay_ratio);
    return {
      value,
      unit: value === "1" ? "sample per item" : "samples per item",
      remark: summary.replay_ratio === null ? "No items are arriving" : limiter,
    };
  });
}

function fill() {
  return trend("Fill", "size", { colour: "blue", steps: WHOLE_STEPS }, ({ summary }) => {
    const { size, capacity } = summary;
    return {
      value: count(size),
      unit: size === 1 ? "item" : "items",
      remark: `${percent(size / capacity)} of ${count(capacity)}${byBytes(summary)}`,
    };
  });
}

function memory() {
  const options = { colour: "blue", format: bytes, label: bytes, steps: POWERS_OF_TWO };
  return trend("Memory", "memory_bytes", options, ({ summary, info }) => {
    const [value, unit] = bytes(summary.memory_bytes).split(" ");
    const ratio = info.compression_ratio;
    const saving = ratio > 1.05 ? `, compressed ${number(ratio)}×` : "";
    const disk = summary.disk_bytes ? `; ${bytes(summary.disk_bytes)} on disk` : "";
    return { value, unit, remark: `${bytes(info.raw_bytes)} of values${saving}${disk}` };
  });
}

function episodeReturn() {
  const lines = [
    { name: "raw", colour: "violet", faint: true },
    { name: "smoothed", colour: "violet" },
  ];
  let whyEmpty;
  const chart = timeline({ lines, signed: true, empty: () => whyEmpty });
  const read = (detail) => {
    const { now, returns, summary, info } = detail;
    whyEmpty = whyNoReturns(detail);
    chart.update(now, returns.time, returns.raw, returns.smoothed);
    const { faulty, faulty_at } = returns;
    const faults = `${plural(faulty, "return")} ${faulty === 1 ? "was" : "were"} NaN or infinite`;
    // The buffer's own, which outlasts a restart and follows a restore.
    const last = info.recent_returns.at(-1) ?? null;
    const episodes = plural(info.episodes_ended, "episode");
    const usual = last === null ? episodes : `Last ${number(last)} · ${episodes}`;
    return {
      value: number(summary.smoothed_return),
      unit: "smoothed",
      remark: faulty ? `${faults}, last ${ago(now - faulty_at)}` : usual,
      warn: faulty > 0,
    };
  };
  return gauge("Episode return", chart, read, lines);
}

function whyNoReturns(detail) {
  const { info, returns } = detail;
  const linked = info.size - info.stand_alone;
  if (returns.raw.length) return "Every return shown is NaN or infinite";
  if (info.size && !linked) {
    return "Items from buffer.add or extend stand alone. A writer or add_episode makes episodes.";
  }
  if (info.has_returns === false) {
    return 'Returns need a field "reward" that is not late. Name another with roles=.';
  }
  if (linked && !info.end_flags.length && !info.episodes_ended) {
    return "No episode has ended: there is no end flag, such as terminated, and no end_episode()";
  }
  return notYet(detail, "No episode has ended yet");
}

function ages() {
  const bars = [{ name: "samples", colour: "teal" }];
  const chart = histogram({ bars, format: duration, marks: () => AGE_MARKS });
  return gauge("Age when sampled", chart, (detail) => {
    const { now, ages } = detail;
    if (!ages) {
      chart.showNothing(notYet(detail, "No batch has been drawn yet"));
      return { value: NONE };
    }
    const total = ages.counts.reduce((sum, n) => sum + n, ages.unknown);
    if (ages.counts.length)
      chart.update(
        now,
        ages.edges,
        ages.counts.map((n) => n / total),
      );
    else chart.showNothing("Their ages are not known");
    const older = `${percent(ages.unknown / total)} are from before ${beginning(detail)}`;
    return {
      value: duration(ages.median),
      unit: "median",
      remark: ages.unknown ? older : "Over the latest batches",
    };
  });
}

function priorities() {
  const bars = [
    { name: "items", colour: "grey" },
    { name: "draws", colour: "teal" },
  ];
  const chart = histogram({ bars, format: roughly, marks: powersOfTen });
  const read = ({ now, priorities, info }) => {
    if (!priorities) {
      chart.showNothing("The buffer is empty");
      return { value: NONE };
    }
    const { edges, items, draws, zero, highest, drawable, collapsed } = priorities;
    const effective = priorities.effective_size;
    if (highest > 0) chart.update(now, edges, items, draws);
    else chart.showNothing("Every priority is 0");
    const without = (remark) => ({ value: NONE, remark, noLegend: true });
    if (effective === null) return without("Items are drawn in order");
    if (!drawable) return without("No item is ready to be drawn");
    const ready = info.config.group_by ? "ready groups" : info.rollouts ? "ready items" : "items";
    const share = `${percent(effective / drawable)} of the ${ready}`;
    const spread = collapsed ? `Collapsed to ${share}` : share;
    const zeros = zero ? ` · ${percent(zero)} are at 0` : "";
    const ignored = !info.delivery.by_mass && info.delivery.order === null;
    return {
      value: number(effective),
      unit: "effective sample size",
      remark: ignored ? `The ${info.config.sampler} sampler ignores them` : spread + zeros,
      warn: collapsed,
      noLegend: !draws,
    };
  };
  return gauge("Priorities", chart, read, bars);
}

function roughly(x) {
  const rounded = Number(x.toPrecision(3));
  // "1B" would read as a byte.
  return rounded >= 1e9 ? scientific(rounded, 3) : brief(rounded);
}

function powersOfTen(edges) {
  const ends = [edges[0] || edges[1], edges.at(-1)];
  const [low, high] = ends.map((edge) => Math.round(Math.log10(edge)));
  return Array.from({ length: high - low + 1 }, (_, n) => 10 ** (low + n));
}
