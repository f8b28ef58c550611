// Requests to the server. monitoring/reports.py and item_reports.py describe the replies.

import { getToken } from "./token.js";

// A connection that died silently would otherwise hold its request for minutes.
const GIVE_UP_MS = 20_000;

/** An answer of "no". Any other error means that there was no answer. */
class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const paths = {
  overview: "watch/overview",
  detail: (name, span) => `watch/buffers/${encodeURIComponent(name)}?span=${span}`,
  inside(name, what, query = {}) {
    const given = Object.entries(query).filter(([, value]) => value !== null);
    return `watch/inside/${encodeURIComponent(name)}/${what}?${new URLSearchParams(given)}`;
  },
};

export async function get(path, signal) {
  const token = getToken();
  const response = await fetch(path, {
    headers: token ? { authorization: `Bearer ${token}` } : {},
    cache: "no-store",
    signal: AbortSignal.any([signal, AbortSignal.timeout(GIVE_UP_MS)]),
  });
  if (response.ok) return response.json();
  const body = await response.json().catch(() => null);
  const foreign = `the server, or a proxy before it, answers with HTTP ${response.status}`;
  throw new Refusal(response.status, body?.error?.message ?? foreign);
}

export function explain(error) {
  if (error.name === "TimeoutError") return "The server is not answering.";
  if (!(error instanceof Refusal)) return "The server cannot be reached.";
  return `${error.message[0].toUpperCase()}${error.message.slice(1)}.`;
}
