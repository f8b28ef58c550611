// On a shard's page: that it is only a part, and where the other parts are.

import { h, setHidden } from "../dom.js";
import { count } from "../format.js";
import { activityLink } from "../routes.js";

export function shardNote(name) {
  const element = h("p.shards.muted", { hidden: "" });
  let shown;

  // A shard's address may be that of a file, which holds its URL.
  function link(url, number) {
    if (!/^https?:\/\//.test(url)) return h("span", `shard ${number} (${url})`);
    const href = `${url.replace(/\/$/, "")}/${activityLink(name)}`;
    return h("a", { href, title: url }, `shard ${number}`);
  }

  return {
    element,
    update({ info: { shard }, shard_urls: urls }) {
      const fingerprint = [shard?.number, ...urls].join("\n");
      if (fingerprint === shown) return;
      shown = fingerprint;
      setHidden(element, urls.length < 2);
      if (!shard) return;
      const others = urls.map(link).filter((_, number) => number !== shard.number);
      element.replaceChildren(
        `These figures are of one of ${count(urls.length)} shards. The others:`,
        ...others.flatMap((other) => [" ", other]),
      );
    },
  };
}
