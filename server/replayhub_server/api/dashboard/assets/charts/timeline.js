// Lines over time.

import { brief, clock, day, duration, number } from "../format.js";
import { LEAST_PAUSE_SECONDS, colour, plot } from "./plot.js";

const SHORTEST_SECONDS = 10;
const LONGEST_PAUSE_SECONDS = 10;

/**
 * Each of `lines` has a `name` and a `colour`, and may be `faint` or `filled`. With `signed`, the
 * axis follows the values instead of starting at 0. `steps` may lie between its labels.
 */
export function timeline({ lines, empty, format = number, label = brief, signed = false, steps }) {
  let columns = null;
  let drawnAt = -Infinity;

  const chart = plot({
    scales: {
      x: { range: timeRange },
      y: { range: signed ? aroundValues : (_, low, high) => [0, high * 1.08 || 1] },
    },
    x: { space: 80, values: timeLabels },
    y: { values: (_, splits) => splits.map(label), ...(steps && { incrs: steps }) },
    series: lines.map((line) => ({
      stroke: colour(line.colour, line.faint ? "66" : ""),
      fill: line.filled ? colour(line.colour, "1f") : undefined,
      width: line.faint ? 1 : 1.5,
      points: { show: tooShortForALine, size: 5, fill: colour(line.colour) },
    })),
    readout(index) {
      const values = lines.map(
        (line, n) => `${lines.length > 1 ? `${line.name} ` : ""}${format(columns[n + 1][index])}`,
      );
      return [clock(columns[0][index]), ...values].join(" · ");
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
        return chart.showNothing(empty);
      }
      if (columns && drawnAt > -Infinity) {
        const [shown] = columns;
        if (shown.length === times.length && shown.at(-1) === times.at(-1)) return;
        // Until it would move by a pixel, the picture is as good as a new one.
        const pixel = Math.min((times.at(-1) - times[0]) / chart.width(), LONGEST_PAUSE_SECONDS);
        if (Math.abs(now - drawnAt) < Math.max(pixel, LEAST_PAUSE_SECONDS)) return;
      }
      [columns, drawnAt] = [[times, ...series], now];
      chart.show(columns, describe(columns));
    },
  };
}

// One point, or the episodes of one store.
function tooShortForALine({ data }, series) {
  const times = data[0].filter((_, n) => data[series][n] !== null);
  return times.at(-1) - times[0] < 0.5;
}

// From the data, since uPlot's own range around a single point is years wide.
function timeRange({ data: [times] }) {
  return [Math.min(times[0], times.at(-1) - SHORTEST_SECONDS), times.at(-1)];
}

function aroundValues(_, low, high) {
  // Equal values still need some height, and so do those that differ only by rounding.
  const size = Math.max(Math.abs(low), Math.abs(high)) || 1;
  const margin = high - low > size * 1e-6 ? (high - low) * 0.08 : size * 0.5;
  return [low - margin, high + margin];
}

function timeLabels(_, splits, axis, space, step) {
  if (step >= 86400) return splits.map(day);
  return splits.map((time) => (step < 60 ? clock(time) : clock(time).slice(0, 5)));
}
