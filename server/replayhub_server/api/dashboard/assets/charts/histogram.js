// Shares in bins whose edges grow by a constant factor. The first edge may be 0.

import { percent } from "../format.js";
import { below, beside } from "./labels.js";
import { LEAST_PAUSE_SECONDS, colour, plot } from "./plot.js";

/** Each of `bars` has a `name` and a `colour`. `marks(edges)` gives round values for the axis. */
export function histogram({ bars, format, marks }) {
  let edges, columns, shown, drawnAt;

  // Bin n lies between n and n + 1 on the axis.
  const factor = () => edges[2] / edges[1];
  const position = (value) => 1 + Math.log(value / edges[1]) / Math.log(factor());
  const bin = (n) => `${format(edges[n])} to ${format(edges[n + 1])}`;

  const onAxis = (at) => at > (edges[0] ? -0.01 : 1) && at < edges.length - 0.99;
  const marked = () => marks(edges).filter((value) => onAxis(position(value)));

  const chart = plot({
    scales: {
      x: { time: false, range: () => [-0.02, edges.length - 0.98] },
      y: { range: (_, low, high) => [0, Math.min(high * 1.08, 1) || 1] },
    },
    x: { splits: () => marked().map(position), ...below(() => marked().map(format)) },
    y: beside(percent),
    series: bars.map((bar, n) => ({
      fill: colour(bar.colour),
      width: 0,
      points: { show: false },
      // Two bars share a bin, one on each side of its middle.
      paths: uPlot.paths.bars(
        bars.length > 1 ? { size: [0.42], align: n ? 1 : -1 } : { size: [0.84] },
      ),
    })),
    readout: (n) => [bin(n), ...shares(n)].join(" · "),
  });

  function shares(n) {
    return columns.filter(Boolean).map((column, k) => `${percent(column[n])} of ${bars[k].name}`);
  }

  function describe() {
    const filled = [...columns[0].keys()].filter((n) => columns.some((column) => column?.[n]));
    return `Histogram. ${filled.map((n) => `${bin(n)}: ${shares(n).join(", ")}.`).join(" ")}`;
  }

  return {
    element: chart.element,
    close: chart.close,
    showNothing(reason) {
      shown = null;
      chart.showNothing(reason);
    },
    /** The last of several columns may be null. */
    update(now, newEdges, ...newColumns) {
      if (shown && Math.abs(now - drawnAt) < LEAST_PAUSE_SECONDS) return;
      const fingerprint = [newEdges, ...newColumns].join(";");
      if (fingerprint === shown) return;
      [edges, columns, shown, drawnAt] = [newEdges, newColumns, fingerprint, now];
      const middles = columns[0].map((_, n) => n + 0.5);
      const heights = columns.map((column) => middles.map((_, n) => column?.[n] || null));
      chart.show([middles, ...heights], describe());
    },
  };
}
