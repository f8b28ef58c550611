// Builds and updates elements. Strings only ever become text, and only changes touch the page.

// Controls, and the marks that turn the direction of writing or break a line.
const UNSEEN = /((?![\t\n])[\p{Cc}\p{Bidi_Control}\u2028\u2029\u200b\ufeff])/gu;

const escaped = (mark) => `\\u${mark.charCodeAt(0).toString(16).padStart(4, "0")}`;
const visible = (text) => text.replace(UNSEEN, escaped);

/** `h("a.quiet", {href}, "text", child)`. Attributes are optional, and `onclick` listens. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else setAttribute(element, name, value);
  }
  for (const child of children.flat().filter(Boolean)) {
    element.append(typeof child === "string" ? visible(child) : child);
  }
  return element;
}

/** Stored text, in which an escape looks different from the same six characters. */
export function marked(text) {
  return text.split(UNSEEN).map((part, index) => (index % 2 ? h("span.escape", part) : part));
}

/** Replaces only the characters that differ, so that a selection of the text survives. */
export function setText(element, text) {
  // Without a node, `:empty` hides it.
  if (!text) return element.firstChild?.remove();
  const node = element.firstChild ?? element.appendChild(new Text());
  const [old, fresh] = [node.data, visible(text)];
  if (old === fresh) return;
  const shorter = Math.min(old.length, fresh.length);
  let [head, tail] = [0, 0];
  while (head < shorter && old[head] === fresh[head]) head++;
  while (head + tail < shorter && old.at(-1 - tail) === fresh.at(-1 - tail)) tail++;
  const middle = fresh.slice(head, fresh.length - tail);
  // In this order, a selection that ended after the old characters ends after the new ones.
  node.insertData(head, middle);
  node.deleteData(head + middle.length, old.length - tail - head);
}

/** Null removes it. */
export function setAttribute(element, name, value) {
  if (value === null) element.removeAttribute(name);
  else if (element.getAttribute(name) !== String(value)) element.setAttribute(name, value);
}

export function setHidden(element, hidden) {
  element.toggleAttribute("hidden", Boolean(hidden));
}

/**
 * Keeps one child of `parent` for each entry, and returns the function that takes the entries.
 * `create(entry)` gives `{element, update}`. A child stays for as long as its key does, and with
 * it its focus.
 */
export function keyedList(parent, keyOf, create) {
  let rows = new Map();
  return (entries) => {
    const kept = new Map();
    for (const entry of entries) {
      let key = keyOf(entry);
      while (kept.has(key)) key += "\0";
      kept.set(key, rows.get(key) ?? create(entry));
      kept.get(key).update?.(entry);
    }
    for (const [key, row] of rows) if (!kept.has(key)) row.element.remove();
    let next = parent.firstChild;
    for (const { element } of kept.values()) {
      if (element === next) next = next.nextSibling;
      else parent.insertBefore(element, next);
    }
    rows = kept;
  };
}
