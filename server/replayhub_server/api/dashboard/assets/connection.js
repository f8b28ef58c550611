// Says whether what the page shows is current.

import { setAttribute, setText } from "./dom.js";
import { moment } from "./format.js";

const label = document.getElementById("connection");
const notice = document.getElementById("notice");
let answeredAt = null;

function show(state, word, message = "") {
  setAttribute(document.body, "data-connection", state);
  setText(label, word);
  setText(notice, message);
}

export function live() {
  answeredAt = Date.now() / 1000;
  show("live", "Live");
}

export function stale(reason) {
  if (!answeredAt) return show("stale", "No data", `${reason} This page keeps trying.`);
  const age = `What you see is from ${moment(answeredAt, Date.now() / 1000)}.`;
  show("stale", "Stale", `${reason} ${age} This page keeps trying.`);
}

export function locked() {
  show("locked", "Locked");
}

/** A new view has shown nothing yet. */
export function loading() {
  answeredAt = null;
  show("loading", "Loading");
}

/** A hidden tab asks for nothing, so it is not live again before the next answer. */
export function paused() {
  if (document.body.dataset.connection === "live") show("paused", "Paused");
}
