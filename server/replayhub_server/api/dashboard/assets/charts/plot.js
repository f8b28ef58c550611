// What every chart shares: its look, and drawing only when someone can see it.

import { h, setAttribute, setHidden, setText } from "../dom.js";
import { FONT } from "./labels.js";

// Drawing is most of what the page costs, so charts follow every other poll. Numbers follow each.
export const LEAST_PAUSE_SECONDS = 1.5;

const colours = new Map();
addEventListener("themechange", () => colours.clear());

/** uPlot calls this at each drawing, so the chart follows the theme. `alpha` is two hex digits. */
export function colour(name, alpha = "") {
  return () => {
    if (!colours.has(name)) {
      colours.set(name, getComputedStyle(document.body).getPropertyValue(`--${name}`).trim());
    }
    return colours.get(name) + alpha;
  };
}

/**
 * `options` has uPlot's `series`, `scales`, and what is particular to its `x` and `y` axes.
 * `readout(index)` words the point under the pointer.
 */
export function plot({ x, y, series, scales, readout }) {
  const surface = h("div.surface", { role: "img" });
  const placeholder = h("p.placeholder");
  const tip = h("p.tip", { "aria-hidden": true });
  const element = h("div.chart", surface, placeholder, tip);
  const axis = { stroke: colour("muted"), font: FONT, ticks: { show: false }, gap: 6 };
  let chart, data, size;
  let [onScreen, outdated] = [false, false];

  const options = {
    scales,
    series: [{}, ...series],
    padding: [8, 18, 0, 0],
    legend: { show: false },
    cursor: { y: false, drag: { x: false }, points: { show: false } },
    axes: [
      { ...axis, grid: { show: false }, ...x },
      { ...axis, space: 22, grid: { stroke: colour("line"), width: 1 }, ...y },
    ],
    hooks: { setCursor: [({ cursor }) => point(cursor.idx)] },
  };

  function point(index) {
    setText(tip, (index != null && !outdated && readout(index)) || "");
  }

  function draw() {
    if (!outdated || !onScreen || !data || !size?.width) return;
    outdated = false;
    if (chart) chart.setData(data);
    else chart = new uPlot({ ...options, ...size }, data, surface);
  }

  const resizes = new ResizeObserver(([{ contentRect }]) => {
    size = { width: Math.floor(contentRect.width), height: Math.floor(contentRect.height) };
    if (size.width) chart?.setSize(size);
    draw();
  });
  const sightings = new IntersectionObserver((entries) => {
    onScreen = entries.at(-1).isIntersecting;
    draw();
  });
  const recolour = () => chart?.redraw(false);
  resizes.observe(element);
  sightings.observe(element);
  addEventListener("themechange", recolour);

  return {
    element,
    width: () => size?.width || Infinity,
    /** `description` stands in for the picture. */
    show(columns, description) {
      [data, outdated] = [columns, true];
      setAttribute(surface, "aria-label", description);
      setHidden(surface, false);
      setHidden(placeholder, true);
      draw();
    },
    showNothing(reason) {
      data = null;
      setText(placeholder, reason);
      setHidden(surface, true);
      setHidden(placeholder, false);
    },
    close() {
      resizes.disconnect();
      sightings.disconnect();
      removeEventListener("themechange", recolour);
      chart?.destroy();
    },
  };
}
