// Lines over time.

import { brief, clock, day, duration, number } from "../format.js";
import { alone, withGaps } from "./gaps.js";
import { below, beside } from "./labels.js";
import { LEAST_PAUSE_SECONDS, colour, plot } from "./plot.js";

const SHORTEST_SECONDS = 10;
const LONGEST_PAUSE_SECONDS = 10;
const [MINUTE, HOUR, DAY] = [60, 3600, 86400];
// None is over 2.5 times the last, so that even a narrow chart has a label.
const TIME_STEPS = [
  ...[1, MINUTE].flatMap((unit) => [1, 2, 5, 10, 15, 30].map((n) => n * unit)),
  ...[1, 2, 3, 6, 12].map((n) => n * HOUR),
  ...[1, 2, 4, 7, 15, 30, 60, 120, 180, 365].map((n) => n * DAY),
];

/**
 * Each of `lines` has a `name` and a `colour`, and may be `faint` or `filled`. With `signed`, the
 * axis follows the values instead of starting at 0. `steps` may lie between its labels.
 * `empty()` says why there is no line.
 */
export function timeline({ lines, empty, format = number, label = brief, signed = false, steps }) {
  let columns = null;
  let drawnAt = -Infinity;
  // Whether it reaches back before today.
  let dated = false;
  let drawn;

  const chart = plot({
    scales: {
      x: { range: timeRange },
      y: { range: signed ? aroundValues : (_, low, high) => [0, high * 1.08 || 1] },
    },
    x: {
      incrs: TIME_STEPS,
      space: (_, axis, low, high, width) => Math.min(70, width / 3.5),
      ...below((_, times, axis, space, step) => times.map((time) => timeLabel(time, step, dated))),
    },
    y: { ...beside(label), ...(steps && { incrs: steps }) },
    series: lines.map((line) => ({
      stroke: colour(line.colour, line.faint ? "66" : ""),
      fill: line.filled ? colour(line.colour, "1f") : undefined,
      width: line.faint ? 1 : 1.5,
      points: { show: false, filter: alone, size: 5, fill: colour(line.colour) },
    })),
    readout(index) {
      const values = lines.map(
        (line, n) => `${lines.length > 1 ? `${line.name} ` : ""}${format(columns[n + 1][index])}`,
      );
      const time = columns[0][index];
      return [dated ? `${day(time)} ${clock(time)}` : clock(time), ...values].join(" · ");
    },
  });

  function describe([times, ...series]) {
    const parts = series.map((column, n) => {
      const values = column.filter((value) => value !== null);
      const [first, last] = [values[0] ?? null, values.at(-1) ?? null].map(format);
      const [low, high] = [Math.min(...values), Math.max(...values)].map(format);
      return `${lines[n].name}: from ${first} to ${last}, lowest ${low}, highest ${high}.`;
    });
    return `Chart of ${duration(times.at(-1) - times[0])}. ${parts.join(" ")}`;
  }

  return {
    element: chart.element,
    close: chart.close,
    /** The next update is of other data, and must not wait. */
    reset: () => (drawnAt = -Infinity),
    update(now, times, ...series) {
      if (!series.every((column) => column.some((value) => value !== null))) {
        columns = null;
        return chart.showNothing(empty());
      }
      const wasDated = dated;
      dated = date(timeRange({ data: [times] })[0]) !== date(now);
      const extent = `${times.length} to ${times.at(-1)}`;
      if (columns && drawnAt > -Infinity && dated === wasDated) {
        if (extent === drawn) return;
        // Until it would move by a pixel, the picture is as good as a new one.
        const pixel = Math.min((times.at(-1) - times[0]) / chart.width(), LONGEST_PAUSE_SECONDS);
        if (Math.abs(now - drawnAt) < Math.max(pixel, LEAST_PAUSE_SECONDS)) return;
      }
      [columns, drawnAt, drawn] = [withGaps(times, series), now, extent];
      chart.show(columns, describe(columns));
    },
  };
}

const date = (time) => new Date(time * 1000).toDateString();

// From the data, since uPlot's own range around a single point is years wide.
function timeRange({ data: [times] }) {
  return [Math.min(times[0], times.at(-1) - SHORTEST_SECONDS), times.at(-1)];
}

function aroundValues(_, low, high) {
  // Equal values still need some height, and so do those that differ by less than a label shows.
  const size = Math.max(Math.abs(low), Math.abs(high)) || 1;
  const margin = high - low > size * 1e-4 ? (high - low) * 0.08 : size * 0.5;
  return [low - margin, high + margin];
}

function timeLabel(time, step, dated) {
  if (step >= DAY) return day(time);
  const hour = step < MINUTE ? clock(time) : clock(time).slice(0, 5);
  return dated ? `${hour}\n${day(time)}` : hour;
}
