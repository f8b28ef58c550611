// Where a step stands in its episode, in words.
//
// The server knows the steps around it up to the first gap each way. It does not know what lies
// beyond a gap, nor whether the step after the last is still to come.

import { count, plural } from "../format.js";

const hasStart = ({ number, index }) => number === index + 1;

export function step({ index, length, ended, number }) {
  if (number === null) return "Step number unknown";
  const last = number + length - 1 - index;
  return `Step ${count(number)} of ${ended ? "" : "at least "}${count(last)}`;
}

/** An episode goes by the id of its first step. */
export const episodeId = (place) => (hasStart(place) ? place.first_id : null);

export function position(place) {
  const { index, length, ended, number } = place;
  if (number === null) {
    const run = `It is number ${count(index + 1)} in a run of ${plural(length, "step")}`;
    return `${step(place)}, because the episode's start was not seen here. ${run}.`;
  }
  const earliest = number - index;
  const gaps = [
    !hasStart(place) &&
      `Step ${count(earliest - 1)} is not here, so the slider starts at step ${count(earliest)}.`,
    !ended && `Step ${count(earliest + length)} has not arrived, or is no longer here.`,
  ].filter(Boolean);
  return gaps.length ? `${step(place)}. ${gaps.join(" ")}` : step(place);
}

export const ALONE =
  "This item stands alone: it was not stored as a step of an episode. " +
  "buffer.add and buffer.extend store such items, while a writer and add_episode link steps.";
