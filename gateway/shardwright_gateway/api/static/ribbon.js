// A model's layers as one strip, cut where its shards are.

import { make, set } from "./dom.js";

const HUES = [275, 190, 335, 240, 305, 215, 355, 258]; // none of the green, amber and red that states have
const MOST_NAMED = 8; // with more shards, a piece has room only for its layers
const hues = new Map();

// A node keeps its colour from plan to plan, so that layers can be seen to move.
export function hue(node) {
  if (!hues.has(node)) hues.set(node, HUES[hues.size % HUES.length]);
  return hues.get(node);
}

export const span = (shard) => `${shard.layerStart}–${shard.layerEnd}`;

export function ribbon(shards) {
  const words = (shard) => `layers ${span(shard)} on ${shard.node} at ${shard.weights}`;
  const named = (shard) => [make("b", shard.node), ` ${span(shard)}`, shard.weights !== "Full" && ` ${shard.weights}`];
  const piece = (shard) =>
    set(make("span", shards.length > MOST_NAMED ? span(shard) : named(shard)), {
      title: words(shard),
      "data-state": shard.state ?? "",
      "--hue": hue(shard.node),
      "--layers": (shard.layerEnd - shard.layerStart) / shards.filter((it) => it.layerEnd === shard.layerEnd).length,
    });
  return set(make("div.ribbon", shards.map(piece)), { role: "img", "aria-label": shards.map(words).join(", ") });
}
