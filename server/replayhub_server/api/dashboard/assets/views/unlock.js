// Asks for the token.

import { h, setText } from "../dom.js";

export function unlockView(refused, useToken) {
  // It has no name, so that no submission could put it in a URL.
  const input = h("input", {
    id: "token",
    type: "password",
    autocomplete: "off",
    required: "",
    "aria-describedby": "token-error",
  });
  const error = h("p.error", { id: "token-error", role: "alert" });
  if (refused) setText(error, "That token is not this server's.");

  function submit(event) {
    event.preventDefault();
    const token = input.value.trim();
    // Anything else cannot go into a header.
    if (/^[!-~]+$/.test(token)) useToken(token);
    else setText(error, "A token has only ASCII letters, digits and punctuation, and no spaces.");
  }

  const element = h(
    "form.card.empty.unlock",
    { onsubmit: submit },
    h("h1", "This server needs a token"),
    h("p", "A read-only token is enough. It is kept in this tab until you close it."),
    h("label", { for: "token" }, "Token"),
    h("div.row", input, h("button.primary", "Unlock")),
    error,
  );
  return { element, focus: () => input.focus() };
}
