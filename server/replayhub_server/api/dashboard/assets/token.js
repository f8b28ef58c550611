// The token. It is kept for this tab only, and leaves it only in a header.

// Several servers may share an origin, each behind its own prefix.
const KEY = `replayhub-token:${location.pathname}`;
let token = null;
try {
  token = sessionStorage.getItem(KEY);
} catch {
  // Storage is blocked, so the token lasts until the page is reloaded.
}

export const getToken = () => token;

/** Null forgets it. */
export function setToken(value) {
  token = value;
  try {
    if (token) sessionStorage.setItem(KEY, token);
    else sessionStorage.removeItem(KEY);
  } catch {
    // As above.
  }
}
