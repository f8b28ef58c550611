// A server knows a buffer's activity only from when it created, loaded or was sent the buffer.

import { moment } from "../format.js";

/** As in "the restart at 14:02:11". */
export function beginning({ origin, began_at, now }) {
  const event = origin === "creation" ? "buffer's creation" : origin;
  return `the ${event} at ${moment(began_at, now)}`;
}

/** Says that something has not happened, in the words `never` only if that is known. */
export function notYet(detail, never) {
  return detail.origin === "creation" ? never : `Not since ${beginning(detail)}`;
}
