// Asks for one route once a second: never twice at a time, and not while the tab is hidden.

import { get } from "./api.js";

const PERIOD_MS = 1000;
// A server that takes most of the period to answer still gets a rest.
const REST_MS = 250;
const SLOW_MS = 3000;

export function poller({ path, onData, onError, onSlow, onPause }) {
  let running = false;
  let control, timer;

  function cancel() {
    control?.abort();
    clearTimeout(timer);
  }

  async function poll() {
    cancel();
    if (!running) return;
    if (document.hidden) return onPause();
    const { signal } = (control = new AbortController());
    const started = performance.now();
    // The request stays open, since another would only queue up behind it.
    timer = setTimeout(onSlow, SLOW_MS);
    const report = await get(path(), signal).then(
      (data) => () => onData(data),
      (error) => () => onError(error),
    );
    if (signal.aborted) return;
    clearTimeout(timer);
    timer = setTimeout(poll, Math.max(PERIOD_MS - (performance.now() - started), REST_MS));
    report();
  }

  document.addEventListener("visibilitychange", poll);
  return {
    /** Asks now, and drops any answer that is still on its way. */
    start() {
      running = true;
      poll();
    },
    stop() {
      running = false;
      cancel();
    },
  };
}
