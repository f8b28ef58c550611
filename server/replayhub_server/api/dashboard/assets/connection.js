// Says whether what the page shows is current.

import { setAttribute, setText } from "./dom.js";
import { clock } from "./format.js";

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
  const age = answeredAt ? ` What you see is from ${clock(answeredAt)}.` : "";
  show("stale", "Stale", `${reason}${age} This page keeps trying.`);
}

export function locked() {
  show("locked", "Locked");
}

/** A new view has shown nothing yet. */
export function forgetAnswer() {
  answeredAt = null;
}
