/**
 * Returns whether the browser allowed it, which it does for a few seconds after a click.
 * `navigator.clipboard` would be absent on plain http, unless the host is localhost.
 */
export function copyText(text) {
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  const allowed = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  return allowed;
}
