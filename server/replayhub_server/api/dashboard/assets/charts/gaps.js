// Where a line must not be drawn, because nothing is known there.

// A gap is longer than all of these.
const LEAST_SECONDS = 5;
const USUAL_PAUSES = 10;
const SHARE_OF_SPAN = 0.05;
// A line that is shorter could be overlooked.
const LEAST_PIXELS = 3;

/** The columns of a chart, with a null in each gap between the times. A null breaks a line. */
export function withGaps(times, series) {
  const pauses = times.slice(1).map((time, n) => time - times[n]);
  const sorted = pauses.filter(Boolean).sort((a, b) => a - b);
  const usual = sorted[(sorted.length - 1) >> 1] ?? 0;
  const span = times.at(-1) - times[0];
  const longest = Math.max(LEAST_SECONDS, usual * USUAL_PAUSES, span * SHARE_OF_SPAN);
  const widen = (column, filler) =>
    column.flatMap((value, n) => (pauses[n] > longest ? [value, filler(n)] : value));
  return [
    widen(times, (n) => times[n] + pauses[n] / 2),
    ...series.map((column) => widen(column, () => null)),
  ];
}

/** For uPlot: the points whose piece of the line is too short to be seen. They become dots. */
export function alone(chart, series) {
  const [times, values] = [chart.data[0], chart.data[series]];
  const pieces = [[]];
  values.forEach((value, n) => (value === null ? pieces.push([]) : pieces.at(-1).push(n)));
  const at = (n) => chart.valToPos(times[n], "x");
  return pieces.filter((piece) => at(piece.at(-1)) - at(piece[0]) < LEAST_PIXELS).flat();
}
