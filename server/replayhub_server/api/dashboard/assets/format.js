// Numbers and times, as people read them. Null is a value that does not exist.

export const NONE = "–";

// The sentences are English, so the separators are too.
const formatter = (options) => new Intl.NumberFormat("en-US", options).format;
const whole = formatter({ maximumFractionDigits: 0 });
const threeDigits = formatter({ maximumSignificantDigits: 3 });
const sixDigits = formatter({ maximumSignificantDigits: 6 });
const shortened = formatter({ notation: "compact", maximumSignificantDigits: 6 });
const dateFormatter = (options) => new Intl.DateTimeFormat("en-GB", options).format;
const timeOfDay = dateFormatter({ timeStyle: "medium" });
const dayOfYear = dateFormatter({ day: "numeric", month: "short" });

const extreme = (x) => x !== 0 && (Math.abs(x) < 1e-3 || Math.abs(x) >= 1e12);
export const scientific = (x, digits) => x.toExponential(digits - 1).replace(/\.?0*e\+?/, "e");

export const count = whole;
export const plural = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;

/** A version or a step. JavaScript has rounded one that is beyond 2 ** 53. */
export const serial = (n) => (Number.isSafeInteger(n) ? String(n) : `about ${scientific(n, 6)}`);

export function number(x) {
  if (x === null) return NONE;
  if (extreme(x)) return scientific(x, 3);
  return Math.abs(x) >= 100 ? whole(x) : threeDigits(x);
}

export function precise(x) {
  if (x === null) return NONE;
  if (extreme(x)) return scientific(x, 6);
  return Number.isInteger(x) ? whole(x) : sixDigits(x);
}

/** For an axis, which has little room. */
export function brief(x) {
  if (extreme(x)) return scientific(x, 4);
  return Math.abs(x) >= 1000 ? shortened(x) : sixDigits(x || 0);
}

/** Rounding never makes it look like none or like all. */
export function percent(share) {
  if (share > 0 && share < 0.0001) return "<0.01%";
  if (share > 0.99 && share < 1) return ">99%";
  return `${Number((share * 100).toPrecision(share < 1 ? 2 : 3))}%`;
}

export function bytes(size) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(size, 1)) / 10), units.length - 1);
  return `${number(size / 1024 ** power)} ${units[power]}`;
}

export function duration(seconds) {
  if (seconds === null) return NONE;
  const units = [
    ["d", 86400],
    ["h", 3600],
    ["min", 60],
    ["s", 1],
  ];
  const [unit, length] = units.find(([, length]) => seconds >= length) ?? ["ms", 0.001];
  const amount = seconds / length;
  return `${amount < 10 ? Number(amount.toFixed(1)) : whole(amount)} ${unit}`;
}

export const ago = (seconds) => (seconds < 2 ? "just now" : `${duration(Math.floor(seconds))} ago`);
export const clock = (time) => timeOfDay(time * 1000);
export const day = (time) => dayOfYear(time * 1000);

/** The time of day, and the day too unless it is that of `now`. */
export const moment = (time, now) =>
  day(time) === day(now) && now - time < 86400 ? clock(time) : `${clock(time)} on ${day(time)}`;

/** As Python writes it. */
export function shape(axes) {
  return `(${axes.map((length) => length ?? "None").join(", ")}${axes.length === 1 ? "," : ""})`;
}
