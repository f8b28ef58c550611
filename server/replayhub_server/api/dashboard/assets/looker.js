// Requests for a buffer's items. Unlike a poll, such a look is made only when a card asks for it.

import { get, paths } from "./api.js";

// The server has understood and said no, and would say it again.
const FINAL = [400, 403, 404];

/**
 * Looks into one buffer, a request at a time, until `stop`. Tell it of each poll's summary with
 * `polled`. It then repeats the looks that failed, or calls `onReplaced` if the buffer's contents
 * were replaced, or loaded again, since the poll before.
 */
export function looker(name, onReplaced) {
  const control = new AbortController();
  // The looks that failed, by their cards.
  const failed = new Map();
  let last = Promise.resolve();
  let since;

  /** For one card, which hears only the outcome of its latest `ask`. Answers get a `takenAt`. */
  function channel(onAnswer, onFailure) {
    let latest;
    const card = {
      ask(what, query) {
        const repeat = () => card.ask(what, query);
        const wanted = () => latest === repeat && !control.signal.aborted;
        const fail = (error) => {
          if (!FINAL.includes(error.status)) failed.set(card, repeat);
          onFailure(error);
        };
        card.cancel();
        latest = repeat;
        last = last
          .then(() => wanted() && get(paths.inside(name, what, query), control.signal))
          .then(
            (answer) => wanted() && onAnswer({ ...answer, takenAt: Date.now() / 1000 }),
            (error) => wanted() && fail(error),
          )
          // A card that cannot show its answer must not end the looks of the others.
          .catch(reportError);
      },
      cancel() {
        latest = null;
        failed.delete(card);
      },
    };
    return card;
  }

  return {
    channel,
    polled({ contents_since }) {
      const replaced = contents_since !== (since ?? contents_since);
      since = contents_since;
      if (replaced) onReplaced();
      for (const repeat of [...failed.values()]) repeat();
    },
    stop: () => control.abort(),
  };
}
