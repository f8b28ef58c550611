// Fits the labels of an axis into the room that its chart has.

const FONT_PIXELS = 11;
export const FONT = `${FONT_PIXELS}px system-ui, sans-serif`;
const LINE_PIXELS = 13;
const APART_PIXELS = 8;

const ruler = new OffscreenCanvas(1, 1).getContext("2d");
ruler.font = FONT;

const lines = (label) => label?.split("\n") ?? [];
const widthOf = (label) => Math.max(0, ...lines(label).map((one) => ruler.measureText(one).width));
const heightOf = (label) => LINE_PIXELS * lines(label).length;

/** Options for uPlot's x axis. It leaves out a label that would be cut off, or touch another. */
export function below(labelsOf) {
  return {
    lineGap: LINE_PIXELS / FONT_PIXELS,
    size: (_, labels) => 9 + Math.max(LINE_PIXELS, ...(labels ?? []).map(heightOf)),
    values(chart, splits, ...rest) {
      let free = 0;
      return labelsOf(chart, splits, ...rest).map((label, n) => {
        const middle = chart.bbox.left / uPlot.pxRatio + chart.valToPos(splits[n], "x");
        const half = widthOf(label) / 2 + 1;
        if (middle - half < free || middle + half > chart.width) return null;
        free = middle + half + APART_PIXELS;
        return label;
      });
    },
  };
}

/** Options for uPlot's y axis. It leaves out a label that rounding makes the same as the last. */
export function beside(label) {
  return {
    // Not less than three digits take, so that the plot seldom moves.
    size: (_, labels) => 10 + Math.ceil(Math.max(...["000", ...(labels ?? [])].map(widthOf))),
    values: (_, splits) =>
      splits.map(label).map((text, n, all) => (text === all[n - 1] ? null : text)),
  };
}
