// The page's addresses. They follow a "#", so that they work behind any path prefix.

export const SPANS = { recent: "Recent", run: "Whole run" };
export const ORDERS = { newest: "Newest", random: "Random", priority: "Highest priority" };

export function activityLink(name, span = "recent") {
  return `#/buffers/${encodeURIComponent(name)}${span === "recent" ? "" : `?span=${span}`}`;
}

export function insideLink(name, order = "newest") {
  return `${activityLink(name)}/inside${order === "newest" ? "" : `?order=${order}`}`;
}

/** Opens one item. `id` is a string, since JavaScript would round it. */
export function itemLink(name, id) {
  return `${insideLink(name)}?${new URLSearchParams({ id })}`;
}

/** Without a name, it is the overview. */
export function currentRoute() {
  const [, name, inside, query] =
    location.hash.match(/^#\/buffers\/([^/?]+)(\/inside)?\/?(?:\?(.*))?$/) ?? [];
  const choice = (key, choices) => {
    const given = new URLSearchParams(query).get(key);
    return Object.hasOwn(choices, given) ? given : Object.keys(choices)[0];
  };
  return {
    name: name && decoded(name),
    inside: Boolean(inside),
    span: choice("span", SPANS),
    order: choice("order", ORDERS),
  };
}

function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}
