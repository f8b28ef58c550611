// Shows the view that the address names, and feeds it.
//
// A view has an `element`, the `path()` to poll and `show(data)`. It may have `navigate(route)`,
// `close()`, and `refused(error)`, which returns whether the view deals with it.

import { explain } from "./api.js";
import * as connection from "./connection.js";
import { setHidden } from "./dom.js";
import { poller } from "./poller.js";
import { currentRoute } from "./routes.js";
import { getToken, setToken } from "./token.js";
import { bufferView } from "./views/buffer.js";
import { overviewView } from "./views/overview.js";
import { unlockView } from "./views/unlock.js";

const main = document.getElementById("view");
const forget = document.getElementById("forget");
let view = null;

const polling = poller({
  path: () => view.path(),
  onData(data) {
    try {
      view.show(data);
    } catch (error) {
      connection.stale("The server's answer could not be shown. If it was upgraded, reload.");
      throw error;
    }
    setHidden(forget, !getToken());
    connection.live();
  },
  onError(error) {
    if (error.status === 401) lock();
    else if (view.refused?.(error)) polling.start();
    else connection.stale(explain(error));
  },
  onSlow: () => connection.stale("The server is not answering."),
  onPause: connection.paused,
});

function mount(next) {
  const first = view === null;
  view?.close?.();
  view = next;
  main.replaceChildren(view.element);
  connection.loading();
  if (first) return;
  // What had the focus is gone, and the keyboard would start again from the top.
  main.focus({ preventScroll: true });
  scrollTo(0, 0);
}

function open({ afresh = false } = {}) {
  const route = currentRoute();
  if (!route.name) mount(overviewView());
  else if (afresh || route.name !== view?.name) mount(bufferView(route.name));
  view.navigate?.(route);
  document.title = route.name ? `${route.name} · ReplayHub` : "ReplayHub";
  polling.start();
}

function forgetToken() {
  setToken(null);
  setHidden(forget, true);
}

function lock() {
  const refused = Boolean(getToken());
  polling.stop();
  forgetToken();
  mount(
    unlockView(refused, (token) => {
      setToken(token);
      open();
    }),
  );
  connection.locked();
  view.focus();
}

// Whether the server still needs a token is for the server to say.
forget.addEventListener("click", () => {
  forgetToken();
  open({ afresh: true });
});
addEventListener("hashchange", () => open());
open();
