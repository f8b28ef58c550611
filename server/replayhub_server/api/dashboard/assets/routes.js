// The page's addresses. They follow a "#", so that they work behind any path prefix.

export const SPANS = { recent: "Recent", run: "Whole run" };
export const ORDERS = {
  newest: "Newest",
  oldest: "Oldest",
  priority: "Highest priority",
  lowest_priority: "Lowest priority",
  most_sampled: "Most sampled",
  least_sampled: "Least sampled",
  random: "Random",
};

export function activityLink(name, span = "recent") {
  return `#/buffers/${encodeURIComponent(name)}${span === "recent" ? "" : `?span=${span}`}`;
}

/** `after` or `before` names a page, and `id` the item that is open. */
export function insideLink(name, { order, after, before, id } = {}) {
  const given = Object.entries({ order: order === "newest" ? null : order, after, before, id });
  const query = String(new URLSearchParams(given.filter(([, value]) => value)));
  return `${activityLink(name)}/inside${query && `?${query}`}`;
}

/** Opens one item. `id` is a string, since JavaScript would round it. */
export function itemLink(name, id) {
  return insideLink(name, { id });
}

/** Without a name, it is the overview. */
export function currentRoute() {
  const [, name, inside, query] =
    location.hash.match(/^#\/buffers\/([^/?]+)(\/inside)?\/?(?:\?(.*))?$/) ?? [];
  const given = (key) => new URLSearchParams(query).get(key) || null;
  const choice = (key, choices) =>
    Object.hasOwn(choices, given(key)) ? given(key) : Object.keys(choices)[0];
  return {
    name: name && decoded(name),
    inside: Boolean(inside),
    span: choice("span", SPANS),
    order: choice("order", ORDERS),
    after: given("after"),
    before: given("before"),
    id: given("id"),
  };
}

function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}
