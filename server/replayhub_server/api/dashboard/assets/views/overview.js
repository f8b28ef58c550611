// Every buffer, in a few numbers each.

import { paths } from "../api.js";
import { h, keyedList, setHidden, setText } from "../dom.js";
import { bytes, count, duration, number, plural } from "../format.js";
import { activityLink } from "../routes.js";
import { getToken } from "../token.js";
import { byBytes, facts, snippet, status } from "./parts.js";
import { rolloutNumbers } from "./rollouts.js";

export function overviewView() {
  const server = h("p.muted");
  const list = h("ul.buffers");
  const fill = keyedList(list, (summary) => summary.name, bufferRow);
  const empty = h(
    "section.card.empty",
    { hidden: "" },
    h("h2", "This server has no buffers"),
    h("p", "Install the SDK with ", h("code", "pip install ."), " in a clone of ReplayHub."),
    h("p", "Then run this in Python, and a buffer appears here."),
    getToken() && h("p", "Set REPLAYHUB_TOKEN first. A read-only token cannot create a buffer."),
    snippet(
      'buffer = client.create_buffer("demo", kind="prioritized", capacity=100_000, exist_ok=True)',
      "with buffer.writer() as writer:",
      "    for step in range(1000):",
      '        writer.add({"obs": [0.1, 0.2], "action": step % 2, "reward": 1.0})',
    ),
  );
  return {
    element: h("div.stack", h("div.heading", h("h1", "Buffers"), server), list, empty),
    path: () => paths.overview,
    show({ now, started_at, version, memory_limit, memory_reserved, buffers }) {
      const memory = `${bytes(memory_reserved)} of ${bytes(memory_limit)} of memory reserved`;
      const uptime = duration(Math.ceil(now - started_at));
      setText(server, `${memory} · up ${uptime} · version ${version}`);
      setHidden(empty, buffers.length);
      setHidden(list, !buffers.length);
      fill(buffers);
    },
  };
}

function bufferRow({ name }) {
  const [kind, state, numbers] = [h("span.chip"), status(), facts(".numbers")];
  const rollouts = facts(".numbers");
  const [held, level] = [h("span"), h("span.level")];
  const meter = h("div.meter", held, h("span.track", { "aria-hidden": true }, level));
  const title = h("h2", h("a", { href: activityLink(name) }, name));
  const heading = h("div.heading", title, kind, meter);
  return {
    element: h("li.card", heading, state.element, numbers.element, rollouts.element),
    update(summary) {
      state.update(summary);
      setText(kind, summary.kind);
      for (const part of [meter, numbers.element]) setHidden(part, !summary.loaded);
      setHidden(rollouts.element, !summary.rollouts);
      if (!summary.loaded) return;
      if (summary.rollouts) rollouts.update(rolloutNumbers(summary.rollouts));
      const items = `${count(summary.size)} of ${plural(summary.capacity, "item")}`;
      setText(held, items + byBytes(summary));
      level.style.width = `${fillPercent(summary)}%`;
      numbers.update({
        "Stored /s": number(summary.store_rate),
        "Sampled /s": number(summary.sample_rate),
        "Replay ratio": number(summary.replay_ratio),
        "Smoothed return": number(summary.smoothed_return),
        "Active writers": count(summary.writers),
        Memory: bytes(summary.memory_bytes),
        "On disk": summary.disk_bytes ? bytes(summary.disk_bytes) : "nothing",
      });
    },
  };
}

/** The bar looks empty or full only if the buffer is. */
function fillPercent({ size, capacity, max_bytes_share }) {
  const share = Math.max(size / capacity, max_bytes_share ?? 0);
  if (share >= 1) return 100;
  return size && Math.min(Math.max(Math.round(100 * share), 2), 97);
}
